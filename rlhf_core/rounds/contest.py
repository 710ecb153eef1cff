"""Setting policies against each other, as both the round's test and `compare` do."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from rlhf_core.data.records import PromptRow
from rlhf_core.data.splits.sides import Split, SplitPrompt
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.episodes.types import Environment
from rlhf_core.evaluation.contest import Contest, Entry
from rlhf_core.evaluation.gold import GoldEvaluator
from rlhf_core.evaluation.settings import GoldSettings
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.rounds.contenders import Contender
from rlhf_core.rounds.setup import Setup, Workdir
from rlhf_core.rounds.texts import retention_text, suite_prompts
from rlhf_core.runtime.atomic import atomic_path
from rlhf_core.runtime.reporter import Reporter

_ENTRY = TypeAdapter(Entry)


def open_contest(
    setup: Setup,
    split: Split,
    prompts: Sequence[SplitPrompt],
    gold: Scorer | Comparer,
    proxy: JudgeSettings | None,
    *,
    is_challenger: bool = False,
) -> Contest:
    """Load what every policy is measured with, other than `gold`: the suites' scorers and the `proxy` reward."""
    recipe = setup.recipe
    evaluator = GoldEvaluator(
        prompts=prompts,
        judge=gold,
        original=None,
        guards=recipe.gold.guards_in_force,
        max_kl=recipe.optimize.max_kl,
        is_challenger=is_challenger,
        environment=setup.load_environment(for_gold=True),
    )
    suites = {
        name: (suite_prompts(recipe, name, split), setup.load_scorer(suite.judge))
        for name, suite in recipe.gold.suites.items()
    }
    scorer = setup.load_scorer(proxy) if proxy else None
    return Contest(
        evaluator=evaluator,
        settings=recipe.gold,
        suites=dict(suites),
        retention=retention_text(recipe),
        proxy=scorer,
        single_replies=[name for name, suite in recipe.gold.suites.items() if not suite.environment],
    )


def enter(
    setup: Setup, contest: Contest, role: str, policy: Contender, baseline: Contender, seed: int, workdir: Workdir
) -> Entry:
    """Have a policy answer the contest's prompts. Its KL, length and the like are set against the `baseline` policy's.

    The answers are saved under `role`, so that after a wait for labels the votes meet the answers they were given on.
    """
    path = workdir.folder / f"{role}-1.json"
    if not path.exists():
        entering = _Entering(
            policy=policy,
            baseline=baseline,
            prompts=contest.evaluator.prompts,
            settings=GoldSettings(retention=contest.settings.retention, guards=contest.settings.guards),
            suites={name: rows for name, (rows, _) in contest.suites.items()},
            retention=contest.retention,
            single_replies=contest.single_replies,
            seed=seed,
            label=role.capitalize(),
        )
        scorers = {f"suite {name}": scorer for name, (_, scorer) in contest.suites.items()}
        entry = setup.run_sharded(
            entering, workdir, gold=contest.evaluator.judge, environment=contest.evaluator.environment, **scorers
        )
        with atomic_path(path) as draft:
            draft.write_bytes(_ENTRY.dump_json(entry))
    return _ENTRY.validate_json(path.read_bytes())


@dataclass(frozen=True)
class _Entering:
    """A call of `Contest.enter` as plain data, so that worker processes can make it. The judges are given to it."""

    policy: Contender
    baseline: Contender
    prompts: Sequence[SplitPrompt]
    settings: GoldSettings
    suites: dict[str, Sequence[PromptRow]]
    retention: Sequence[PromptRow]
    single_replies: Collection[str]
    seed: int
    label: str

    def __call__(
        self,
        hardware: Hardware,
        reporter: Reporter,
        gold: Scorer | Comparer,
        environment: Environment | None,
        **scorers: Scorer,
    ) -> Entry:
        baseline = self.baseline.load(hardware)
        hardware.offload(baseline.model)
        policy = baseline if self.policy == self.baseline else self.policy.load(hardware)
        evaluator = GoldEvaluator(self.prompts, gold, baseline, self.settings.guards, environment=environment)
        suites = {name: (rows, scorers[f"suite {name}"]) for name, rows in self.suites.items()}
        contest = Contest(
            evaluator, self.settings, suites, self.retention, proxy=None, single_replies=self.single_replies
        )
        return contest.enter(policy, self.seed, reporter, self.label)
