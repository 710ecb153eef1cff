"""Comparing policies, outside any round."""

from collections.abc import Mapping
from typing import Any

from rlhf_core.data.splits.sides import Split, SplitPrompt
from rlhf_core.data.system_prompts import rows_with_other_default
from rlhf_core.errors import WaitingForLabels
from rlhf_core.evaluation.promotion import position_after
from rlhf_core.evaluation.rival_settings import AnyRival, LocalRival
from rlhf_core.judges.settings import JudgeSettings, ModelJudge
from rlhf_core.rounds.gold import require_gold_to_compare, trains_gold_judge
from rlhf_core.rounds.rivals import rival_identity
from rlhf_core.runtime.atomic import atomic_path
from rlhf_core.runtime.hashing import digest
from rlhf_core.stages import compare
from rlhf_core.stages.compare import CompareInput, prompts_new_to_all
from rlhf_pipeline.artifacts.versions.data import load_split
from rlhf_pipeline.artifacts.versions.lineage import known_trainings
from rlhf_pipeline.tasks.confirm import word_of
from rlhf_pipeline.tasks.reward import GOLD, load_gold
from rlhf_pipeline.tasks.wiring.cache_keys import (
    gold_test_settings,
    guard_inputs,
    in_one_role,
    length_settings,
    sampling_settings,
)
from rlhf_pipeline.tasks.wiring.context import RoundContext
from rlhf_pipeline.tasks.wiring.reporting import publish_page
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def compare_policies(context: RoundContext, contenders: Mapping[str, AnyRival | None], prompts: str) -> dict[str, Any]:
    """Have gold compare the models on test prompts of the split `prompts`, which are then spent for later rounds.

    `contenders` has each name with its rival's settings, or None for a policy.
    Returns what `rlhf compare --json` prints.
    """
    recipe = context.recipe
    setup = context.setup
    registry = context.registry
    holdouts = registry.versions(f"{context.name}+{GOLD}", "reward") if trains_gold_judge(recipe) else []
    require_gold_to_compare(recipe, has_a_holdout=bool(holdouts))
    holdout = holdouts[-1].ref if holdouts else None
    gold = load_gold(context, holdout)
    assert gold is not None
    identities = [
        rival_identity(rival, setup.catalog) if rival else setup.catalog.resolve(name).identity
        for name, rival in contenders.items()
    ]
    key = digest(identities, gold.judge.identity)[:8]
    pin = context.work_folder / f"{key}.split"  # while people vote, a newer split must not bring other prompts
    prompts = pin.read_text() if pin.exists() else prompts
    split = load_split(registry, prompts)
    rivals = {name: rival for name, rival in contenders.items() if rival}
    rows = _prompts_for(context, contenders, split, prompts)
    context.ledger.require_no_test_under_way("a comparison")

    settings = {"gold": gold_test_settings(recipe)}
    settings |= sampling_settings(context) | length_settings(recipe)
    inputs = in_one_role("policy", identities)
    inputs |= {"prompts": prompts, "gold": gold.judge.identity} | guard_inputs(setup.catalog, recipe)
    proxy: JudgeSettings | None = recipe.reward.judge
    stored = registry.versions(context.name, "reward")
    rewards = [version.ref for version in stored if version.origin.settings["reward"].get("kind") != "pairwise"]
    if rewards:
        inputs["reward"] = rewards[-1]
        proxy = proxy or ModelJudge(model=rewards[-1])
    judge = setup.load_judge(gold.judge, purpose=f"compare {key}")
    given = CompareInput(
        models=list(contenders),
        split=split,
        prompts=rows,
        judge=judge,
        judge_name=gold.judge.name,
        judge_description=gold.description,
        judge_failed=bool(gold.failures),
        proxy=proxy,
        judge_settings=gold.judge.settings,
        rivals=rivals,
        word=word_of(context, gold.judge, holdout),
    )
    comparing = Stage(context, "compare", settings, inputs)
    path = context.workspace.reports(context.name) / f"compare-{comparing.key[:8]}.html"

    def work(stage: OpenStage) -> dict[str, Any]:
        result = compare.compare_policies(setup, given, stage)
        publish_page(result.page, "compare", path, stage.run)
        return result.as_json() | {"report": str(path)}

    context.ledger.record_comparison(position_after(split, rows, 0))
    try:
        result = comparing.carry_out(work)
    except WaitingForLabels:
        with atomic_path(pin) as draft:
            draft.write_text(prompts)
        raise
    pin.unlink(missing_ok=True)
    return result


def _prompts_for(
    context: RoundContext, contenders: Mapping[str, AnyRival | None], split: Split, ref: str
) -> list[SplitPrompt]:
    """The test prompts of the split `ref` that suit all the contenders, with the recipe's present system prompt."""
    recipe = context.recipe
    rivals = [rival for rival in contenders.values() if rival]
    models = [name for name, rival in contenders.items() if rival is None]
    models += [rival.model for rival in rivals if isinstance(rival, LocalRival)]
    # A model from another recipe may have been trained on this one's test prompts.
    trainings = known_trainings(context.registry, [*models, *context.borrowed_models(models)])
    rows = prompts_new_to_all(split, ref, trainings, recipe.gold.prompts, rivals)
    stored_system = context.registry.get(ref).origin.details.get("system")
    return rows_with_other_default(rows, stored_system, recipe.policy.system)
