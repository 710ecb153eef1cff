"""Making reward models: the one that is optimised, an ensemble's members, and the `holdout` judge."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rlhf_core.console import say
from rlhf_core.data.records import Comparison, on_criterion
from rlhf_core.data.settings import PromptSettings
from rlhf_core.data.solutions import Solution, read_solutions
from rlhf_core.data.sources import reading_identity
from rlhf_core.data.splits import MEASURED, Split
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.evaluation.reward_report import evaluate_scorer
from rlhf_core.judges.model import ModelScorer
from rlhf_core.judges.settings import HoldoutJudge
from rlhf_core.models.source import ModelSource
from rlhf_core.reward.ensemble import Ensemble, load_reward, member_folder
from rlhf_core.reward.fitting import Fitting
from rlhf_core.reward.model import RewardModel
from rlhf_pipeline.artifacts.models import copy_model, resolve_model
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.policies import probe
from rlhf_pipeline.tasks.preferences import load_comparisons, report_reading
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task

JUDGE, MEMBERS = "gold", "members"


@dataclass(frozen=True)
class Role:
    """What one trained model is for."""

    title: str
    part: str | None = None
    criterion: str | None = None
    heads: int = 1


@stage_task
def train_reward(job: Job, basis: Basis, preferences: str | None) -> str:
    """Each member of an ensemble is a stage, so that another `combine` or one more member retrains no other."""
    settings = job.recipe.reward
    if not settings.is_ensemble:
        return _train(job, basis, preferences, settings.model, Role("train the reward model"))
    assert preferences is not None
    _require_criteria(job, load_comparisons(job.registry, preferences))
    models, heads = (settings.ensemble, 1) if settings.members == "models" else (1, settings.ensemble)
    criteria: list[str | None] = [*settings.criteria] or [None]
    roles = [
        Role(f"train member {number}" + (f" for {name}" if name else ""), MEMBERS, name, heads)
        for name in criteria
        for number in range(1, models + 1)
    ]
    members = {f"member_{n}": _train(job, basis, preferences, settings.model, own) for n, own in enumerate(roles, 1)}
    options = {"reward": settings.blend().model_dump()}
    stage = _stage(job, basis, "combine the reward models", options, members | {"preferences": preferences})
    if ref := stage.reusable():
        return ref
    with stage.open() as work:
        sources, hardware = (
            [resolve_model(job.registry, ref) for ref in members.values()],
            Hardware(job.recipe.hardware),
        )
        loaded = [RewardModel.load(source, hardware) for source in sources]
        ensemble = Ensemble.of(loaded, settings.blend(), [role.criterion for role in roles])
        for index, source in enumerate(sources):
            copy_model(source, member_folder(work.output, index))
        return _finish(job, basis, work, ensemble)


def _require_criteria(job: Job, comparisons: Sequence[Comparison]) -> None:
    wanted = job.recipe.reward.criteria
    found = Counter(vote.criterion for comparison in comparisons for vote in comparison.votes)
    for name in wanted:
        if not found[name]:
            raise InputError(
                f"No vote has the criterion '{name}' (they have: {', '.join(filter(None, found)) or 'none'}). Give "
                "the file a `criterion` column, or its source or `collect` a `criterion` key."
            )
    if wanted and (unused := sum(count for name, count in found.items() if name not in wanted)):
        say(f"Warning: {unused:,} vote(s) have none of `reward.criteria`, so no model learns from them.")


@stage_task
def train_gold_judge(job: Job, basis: Basis, preferences: str) -> str:
    judge = job.recipe.gold_judge
    assert isinstance(judge, HoldoutJudge)
    return _train(job, basis, preferences, judge.model or job.recipe.reward.model, Role("train the gold judge", JUDGE))


def _train(job: Job, basis: Basis, preferences: str | None, base: str | None, role: Role) -> str:
    recipe, registry = job.recipe, job.registry
    changes = {"model": base} | ({"kind": "scalar"} if role.part == JUDGE else {})
    training, source = (
        recipe.reward.training().model_copy(update=changes),
        resolve_model(registry, base or basis.original),
    )
    steps = recipe.reward.steps if training.kind == "process" else None
    settings = {"reward": training.model_dump(), "judge_share": judges_share(job), "criterion": role.criterion}
    inputs = {"base": source.identity} | (
        {"steps": reading_identity(steps)} if steps else {"preferences": preferences or ""}
    )
    stage = _stage(job, basis, role.title, settings | {"heads": role.heads}, inputs, role.part)
    if ref := stage.reusable():
        return ref
    split, comparisons = (
        load_split(registry, basis.prompts),
        [] if steps else load_comparisons(registry, inputs["preferences"]),
    )
    comparisons = on_criterion(comparisons, role.criterion) if role.criterion else comparisons
    own, heldout = (
        training_votes(job, split, comparisons, judges=role.part == JUDGE),
        split.select(comparisons, "heldout"),
    )
    sample = probe(job, basis)
    with stage.open() as work:
        solutions = _training_solutions(steps, split, work) if steps else []
        details: dict[str, Any] = {"solutions": len(solutions)} if steps else {"comparisons": len(own)}
        work.reporter.say("  {1:,} {0} to train on.".format(*next(iter(details.items()))))
        typical, seed = ([row.prompt for row in sample.prompts], sample.answers), job.seed(role.title)
        plan = Fitting(source, training, role.heads, seed, own, heldout, solutions, typical, work.folder, work.output)
        if temperature := work.across(plan):
            details["temperature"] = temperature
        if role.part == JUDGE:
            model = RewardModel.load(ModelSource(role.title, work.output, ""), Hardware(recipe.hardware))
            unseen = split.select(comparisons, *MEASURED)
            families = [split[c.prompt].family for c in unseen]
            report = evaluate_scorer(ModelScorer(model, raw=True), unseen, families, work.reporter)
            work.reporter.say(f"  {report or 'No held-out pair has a winner.'}")
            details["report"] = report and asdict(report)
        return work.publish(details)


def _training_solutions(source: PromptSettings, split: Split, work: OpenStage) -> list[Solution]:
    report_reading(work, reading := read_solutions(source))
    return [own for own in reading.records if split[own.prompt].side == "train"]


def training_votes(
    job: Job, split: Split, comparisons: Sequence[Comparison], *, judges: bool = False
) -> list[Comparison]:
    """The training side's, which a `holdout` judge and whatever it judges divide between them."""
    share = judges_share(job)
    return [own for own in split.select(comparisons, "train") if split.is_judges(own.prompt, share) == judges]


def judges_share(job: Job) -> float:
    if not isinstance(job.recipe.gold_judge, HoldoutJudge):
        return 0.0
    return job.recipe.split.judge if job.recipe.learns_from_votes else 1.0


@stage_task
def adopt_reward(job: Job, basis: Basis, model: str) -> str:
    """An existing reward model, normalised like a trained one."""
    settings, source = job.recipe.reward, resolve_model(job.registry, model)
    options = {"from": model, **settings.model_dump(include={"label", "format", "max_length"})}
    stage = _stage(job, basis, "adopt the reward model", {"reward": options}, {"adopted": source.identity})
    if ref := stage.reusable():
        return ref
    loaded = load_reward(source, Hardware(job.recipe.hardware), settings.label, settings.format, settings.max_length)
    with stage.open() as work:
        for index in range(len(loaded.models)) if isinstance(loaded, Ensemble) else ():
            member = ModelSource(source.name, member_folder(source.folder, index), source.identity)
            copy_model(member, member_folder(work.output, index))
        return _finish(job, basis, work, loaded)


def _stage(
    job: Job, basis: Basis, title: str, settings: dict[str, Any], inputs: dict[str, str], part: str | None = None
) -> Stage:
    probe(job, basis)  # a stage of its own, so it comes before this one opens
    recipe = job.recipe
    shared: dict[str, Any] = {"seed": recipe.seed, "precision": recipe.hardware.precision}
    shared["sampling"] = recipe.sampling.model_dump(mode="json")
    inputs = inputs | {"prompts": basis.prompts, "normalised_on": basis.start}
    return Stage(job, title, settings | shared, inputs, "reward", part)


def _finish(job: Job, basis: Basis, work: OpenStage, model: RewardModel | Ensemble) -> str:
    sample = probe(job, basis)
    model.normalise([row.prompt for row in sample.prompts], sample.answers)
    if isinstance(model, Ensemble):
        model.describe(work.output)
    else:
        model.save(work.output)
    return work.publish({})


def require_same_sides(job: Job, reward: str, prompts: str) -> None:
    """A reward model from before the split was redrawn has seen what are now gold's prompts."""
    trained_on = load_split(job.registry, job.registry.get(reward).origin.inputs["prompts"])
    if load_split(job.registry, prompts).holds_back_training_of(trained_on):
        raise InputError(f"{reward} was trained on prompts that {prompts} holds back. Run `rlhf train-reward` again.")
