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
    """Load the suites, the proxy and the `baseline` policy, with which the guards compare every other."""
    recipe = setup.recipe
    evaluator = GoldEvaluator(prompts, gold, setup.load_policy(baseline), recipe.gold.guards, recipe.optimize.max_kl)
    suites = {
        name: (suite_prompts(recipe, name, split), setup.load_scorer(suite.judge))
        for name, suite in recipe.gold.suites.items()
    }
    scorer = setup.load_scorer(proxy) if proxy else None
    return Contest(evaluator, recipe.gold, dict(suites), retention_text(recipe), scorer, setup.seed("suites"))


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
