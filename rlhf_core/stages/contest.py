"""Setting policies against each other, as both the round's test and `compare` do."""

from collections.abc import Sequence

from pydantic import TypeAdapter

from rlhf_core.atomic import atomic_path
from rlhf_core.data.splits import Split, SplitPrompt
from rlhf_core.evaluation.contest import Contest, Entry
from rlhf_core.evaluation.gold import GoldEvaluator
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.stages.setup import Setup, Workdir
from rlhf_core.stages.texts import retention_text, suite_prompts

_ENTRY = TypeAdapter(Entry)


def open_contest(
    setup: Setup,
    split: Split,
    prompts: Sequence[SplitPrompt],
    gold: Scorer | Comparer,
    proxy: JudgeSettings | None,
    baseline: str,
) -> Contest:
    """Load what every policy is measured with: the suites' scorers, the `proxy` reward and the `baseline` policy.

    `gold` is the judge that picks the winners. Every other policy's KL, length and the like are set against the
    baseline's.
    """
    recipe = setup.recipe
    evaluator = GoldEvaluator(
        prompts=prompts,
        judge=gold,
        original=setup.load_policy(baseline),
        guards=recipe.gold.guards,
        max_kl=recipe.optimize.max_kl,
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
    )


def enter(setup: Setup, contest: Contest, role: str, model: str | None, seed: int, workdir: Workdir) -> Entry:
    """Have a policy answer the contest's prompts. A `model` of None is the baseline, which is already loaded.

    The answers are saved under `role`, so that after a wait for labels the votes meet the answers they were given on.
    """
    path = workdir.folder / f"{role}-1.json"
    if not path.exists():
        policy = contest.evaluator.original if model is None else setup.load_policy(model)
        entry = contest.enter(policy, seed, workdir.reporter, role.capitalize())
        with atomic_path(path) as draft:
            draft.write_bytes(_ENTRY.dump_json(entry))
    return _ENTRY.validate_json(path.read_bytes())
