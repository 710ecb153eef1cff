"""What the work that belongs to no round is made from: comparing policies, measuring a judge, and planning."""

from collections.abc import Sequence
from dataclasses import dataclass
from uuid import uuid4

from rlhf_core.data.demonstrations import read_demonstrations
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison
from rlhf_core.data.rows import Reading
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.sources import reading_identity
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.judges.registry import JudgeContext, identify_judge, load_judge
from rlhf_core.judges.settings import JudgeSettings, ModelJudge
from rlhf_core.recipe import Recipe
from rlhf_core.stages.compare import CompareInput, prompts_new_to_all
from rlhf_core.stages.evaluate import EvaluateInput
from rlhf_core.stages.gold import Gold, trains_gold_judge
from rlhf_core.stages.plan import PlanInput
from rlhf_core.stages.unseen import unseen_votes
from rlhf_pipeline.artifacts.catalog import WorkspaceCatalog
from rlhf_pipeline.artifacts.context import Destination, RoundContext
from rlhf_pipeline.artifacts.ledger import Ledger
from rlhf_pipeline.artifacts.lineage import borrowed_models, known_trainings, training_prompts
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.stages.cache_keys import guard_inputs, numbered, sampling_settings
from rlhf_pipeline.artifacts.stages.policy import TEST_KEYS
from rlhf_pipeline.artifacts.stages.reward import GOLD, resolve_gold
from rlhf_pipeline.artifacts.stages.spec import StageSpec
from rlhf_pipeline.artifacts.stored_data import imported_by_hand, load_comparisons, load_demonstrations, load_split


@dataclass(frozen=True)
class CompareRequest:
    spec: StageSpec
    given: CompareInput


def compare_request(context: RoundContext, models: Sequence[str], prompts: str) -> CompareRequest:
    """The recipe's gold judge compares the models on test prompts of the split `prompts`."""
    recipe = context.recipe
    setup = context.setup
    gold = _gold_for_comparing(context)
    split = load_split(context.registry, prompts)
    # A model from another recipe may have been trained on this one's test prompts.
    trainings = known_trainings(context.registry, [*models, *borrowed_models(context, models)])
    rows = prompts_new_to_all(split, prompts, trainings, recipe.gold.prompts)
    context.ledger.require_no_test_under_way("a comparison")

    settings = {"gold": recipe.gold.model_dump(mode="json", include=TEST_KEYS)} | sampling_settings(context)
    settings["serving"] = recipe.policy.serving.model_dump()
    settings["cap"] = recipe.optimize.max_new_tokens
    inputs = numbered("policy", [setup.catalog.resolve(model).identity for model in models])
    inputs |= {"prompts": prompts, "gold": gold.judge.identity} | guard_inputs(setup.catalog, recipe)
    proxy: JudgeSettings | None = recipe.reward.judge
    stored = context.registry.versions(context.name, "reward")
    rewards = [version.ref for version in stored if version.origin.settings["reward"].get("kind") != "pairwise"]
    if rewards:
        inputs["reward"] = rewards[-1]
        proxy = proxy or ModelJudge(model=rewards[-1])
    judge = setup.load_judge(gold.judge)
    given = CompareInput(
        models, split, rows, judge, gold.judge.name, gold.description, bool(gold.failures), proxy, gold.judge.settings
    )
    return CompareRequest(StageSpec(context, "compare", settings, inputs), given)


def _gold_for_comparing(context: RoundContext) -> Gold:
    """The recipe's gold judge or, for `holdout`, the last that a round trained."""
    recipe = context.recipe
    if recipe.gold_judge and recipe.gold_judge.asks_people:
        raise InputError("People judge only within a round. Name another judge with `--set gold.judge=…`.")
    holdout = None
    if trains_gold_judge(recipe):
        stored = context.registry.versions(f"{context.name}+{GOLD}", "reward")
        if not stored:
            raise InputError(
                f"'{context.name}' has not trained its `holdout` judge yet. Run a round, or give `gold.judge`."
            )
        holdout = stored[-1].ref
    gold = resolve_gold(context, holdout)
    if gold is None:
        raise InputError(f"The recipe '{context.name}' has no judge to compare with. Give `gold.judge`.")
    return gold


@dataclass(frozen=True)
class EvaluateRequest:
    spec: StageSpec
    given: EvaluateInput
    reading: Reading[Comparison] | None  # None for stored preferences


def evaluate_request(
    destination: Destination, settings: JudgeSettings, data: PreferenceSource, probes: int, hardware: Hardware
) -> EvaluateRequest:
    registry = destination.registry
    catalog = WorkspaceCatalog(registry)
    judge = identify_judge(settings, catalog)
    if is_reference(data.source):
        reading = None
        identity = registry.get(data.source, "preferences").ref
        comparisons = load_comparisons(registry, identity)
    else:
        reading = read_preferences(data)
        identity = reading_identity(data)
        comparisons = reading.records
    votes = unseen_votes(comparisons, training_prompts(registry, settings.trained_model))
    loaded = load_judge(settings, JudgeContext(catalog, hardware, destination.workspace.judge_calls, raw=True))
    # A function's imports or a served model may have changed unseen, so each evaluation is a run of its own.
    options = {"model": judge.name, "data": data.source, "probes": probes, "attempt": uuid4().hex}
    spec = StageSpec(destination, "measure a judge", options, {"judge": judge.identity, "preferences": identity})
    return EvaluateRequest(spec, EvaluateInput(loaded, judge.name, votes, data.source, probes), reading)


def plan_input(registry: Registry, recipe: Recipe) -> PlanInput:
    """Read the recipe's votes and demonstrations, from files and from the store."""
    comparisons: list[Comparison] = []
    for source in recipe.preferences.sources:
        if is_reference(source.source):
            comparisons += load_comparisons(registry, source.source)
        else:
            comparisons += read_preferences(source).records
    for ref in imported_by_hand(registry, recipe.name):
        comparisons += load_comparisons(registry, ref)

    demonstrations: list[AnsweredPrompt] = []
    for answers in recipe.sft.sources if recipe.sft else ():
        if is_reference(answers.source):
            demonstrations += load_demonstrations(registry, answers.source)
        else:
            demonstrations += read_demonstrations(answers).records

    has_finished_a_round = bool(Ledger(registry.workspace, recipe.name).finished())
    first_round_only = recipe.rounds == 1 and not recipe.schedule and not has_finished_a_round
    return PlanInput(comparisons, demonstrations, first_round_only)
