"""Making reward models: the one that is optimised against, an ensemble's members, and the `holdout` judge.

An ensemble combines several reward models, its members. The `holdout` judge is a further reward model, trained on
votes that the others do not see. It serves as "gold": the judge that evaluates the trained policy.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.records import Comparison, on_criterion
from rlhf_core.data.solutions import Solution, read_solutions
from rlhf_core.data.splits.sides import MEASURED, Split
from rlhf_core.environments.environment import with_tools_offered
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rewards.accuracy import RewardReport, evaluate_scorer
from rlhf_core.evaluation.rewards.probes import PROBED_ANSWERS
from rlhf_core.judges.model import ModelScorer
from rlhf_core.models.storage.adapter_folders import as_plain_model
from rlhf_core.models.storage.source import ModelSource, copy_model
from rlhf_core.recipe import Recipe
from rlhf_core.reward.ensemble import Ensemble, load_reward, member_folder
from rlhf_core.reward.model import RewardModel
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import Fitting
from rlhf_core.rounds.gold import training_votes
from rlhf_core.rounds.outputs import report_reading
from rlhf_core.rounds.setup import Setup, Workdir
from rlhf_core.rounds.start import TypicalAnswers
from rlhf_core.runtime.console import say


@dataclass(frozen=True)
class RewardRole:
    """What one trained model is for."""

    title: str  # names its stage, and decides its seed
    criterion: str | None = None  # if set, it learns only the votes on this criterion, such as helpfulness
    heads: int = 1  # how many score heads share its layers
    is_member: bool = False  # True for one model of an ensemble
    is_gold: bool = False  # True for the `holdout` judge


SINGLE_MODEL = RewardRole("train the reward model")
GOLD_JUDGE = RewardRole("train the gold judge", is_gold=True)


@dataclass(frozen=True)
class RewardInput:
    role: RewardRole
    base: ModelSource  # the pretrained model that it starts from
    split: Split
    comparisons: Sequence[Comparison]  # of every part of the split: training, held-out and the rest
    typical: TypicalAnswers


@dataclass(frozen=True)
class TrainedReward:
    examples: int  # how many comparisons it learned or, for a process model, how many solutions
    temperature: float | None  # by which its scores were divided, if one was fitted
    report: RewardReport | None = None  # the gold judge's accuracy. A reward is measured by a stage of its own


def member_roles(recipe: Recipe) -> list[RewardRole]:
    """The models that make up the recipe's ensemble."""
    settings = recipe.reward
    models = settings.ensemble if settings.members == "models" else 1
    heads = settings.ensemble if settings.members == "heads" else 1
    criteria: list[str | None] = [*settings.criteria] or [None]
    roles = []
    for criterion in criteria:
        suffix = f" for {criterion}" if criterion else ""
        for number in range(1, models + 1):
            roles.append(RewardRole(f"train member {number}{suffix}", criterion=criterion, heads=heads, is_member=True))
    return roles


def training_for(recipe: Recipe, role: RewardRole) -> RewardTraining:
    """The settings of one model. The gold judge is always a scalar model, and may have a base of its own."""
    training = recipe.reward.training()
    if not role.is_gold:
        return training
    assert recipe.gold_judge is not None
    return training.model_copy(update={"model": recipe.gold_judge.base_model or training.model, "kind": "scalar"})


def require_criteria(recipe: Recipe, comparisons: Sequence[Comparison]) -> None:
    """Refuse a criterion of the recipe that has no votes, and warn of votes that belong to none."""
    wanted = recipe.reward.criteria
    votes = Counter(vote.criterion for comparison in comparisons for vote in comparison.votes)
    for name in wanted:
        if not votes[name]:
            present = ", ".join(filter(None, votes)) or "none"
            raise InputError(
                f"No vote has the criterion '{name}' (they have: {present}). Give "
                "the file a `criterion` column, or its source or `collect` a `criterion` key."
            )
    unused = sum(count for name, count in votes.items() if name not in wanted)
    if wanted and unused:
        say(f"Warning: {unused:,} vote(s) have none of `reward.criteria`, so no model learns from them.")


def train_reward(setup: Setup, given: RewardInput, workdir: Workdir) -> TrainedReward:
    """Train, calibrate and normalise one model, and save it, or with LoRA its adapter, as the stage's output."""
    role = given.role
    settings = training_for(setup.recipe, role)
    comparisons = on_criterion(given.comparisons, role.criterion) if role.criterion else given.comparisons
    votes = training_votes(setup.recipe, given.split, comparisons, for_gold=role.is_gold)
    if settings.kind == "process":
        solutions = _training_solutions(setup.recipe, given.split, workdir)
        examples = len(solutions)
        workdir.reporter.say(f"  {examples:,} solutions to train on.")
    else:
        _require_votes(votes, given.split.select(comparisons, "train"), role)
        solutions = []
        examples = len(votes)
        workdir.reporter.say(f"  {examples:,} comparisons to train on.")
    fitting = Fitting(
        base=given.base,
        settings=settings,
        heads=role.heads,
        seed=setup.seed(role.title),
        comparisons=with_tools_offered(votes, setup.recipe.environment),
        heldout=with_tools_offered(given.split.select(comparisons, "heldout"), setup.recipe.environment),
        solutions=solutions,
        typical=(given.typical.prompts, given.typical.answers),
        unvoted=list(zip(given.typical.prompts, given.typical.answers, strict=True))[PROBED_ANSWERS:],
        folder=workdir.folder,
        output=workdir.output,
        stored_type=setup.recipe.storage.dtype,
    )
    temperature = setup.run(fitting, workdir)
    report = _measure_gold_judge(setup, given, comparisons, workdir) if role.is_gold else None
    return TrainedReward(examples, temperature, report)


def _require_votes(votes: Sequence[Comparison], all_training_votes: Sequence[Comparison], role: RewardRole) -> None:
    """Raise InputError, with the cause, if the split has left this model no votes to learn from."""
    if votes:
        return
    if not all_training_votes:
        raise InputError(f"No vote is on a training prompt, so none can {role.title}. Add votes on more prompts.")
    taker, change = ("the reward", "raise") if role.is_gold else ("the `holdout` judge", "lower")
    raise InputError(
        f"No vote is left to {role.title}, because every training prompt with votes went to {taker}. "
        f"Add votes on more prompts, {change} `split.judge`, or name another `gold.judge`."
    )


def combine_members(setup: Setup, members: Sequence[ModelSource], typical: TypicalAnswers, output: Path) -> None:
    """Save as one ensemble the models that were trained for `member_roles`, given in that order."""
    models = [RewardModel.load(member, setup.hardware) for member in members]
    criteria = [role.criterion for role in member_roles(setup.recipe)]
    ensemble = Ensemble.of(models, setup.recipe.reward.blend(), criteria)
    for index, member in enumerate(members):
        copy_model(member, member_folder(output, index))
    ensemble.normalise(typical.prompts, typical.answers)
    ensemble.save_manifest(output)


def adopt_reward(setup: Setup, source: ModelSource, typical: TypicalAnswers, output: Path) -> None:
    """Save a copy of an existing reward model, normalised like one that was trained here."""
    settings = setup.recipe.reward
    model = load_reward(
        source,
        setup.hardware,
        label=settings.label,
        text_format=settings.format,
        max_length=settings.max_length,
        sees_reasoning=settings.sees_reasoning,
    )
    model.normalise(typical.prompts, typical.answers)
    if not isinstance(model, Ensemble):
        model.save(output)
        return
    for index in range(len(model.models)):
        member = ModelSource(name=source.name, folder=member_folder(source.folder, index), identity=source.identity)
        copy_model(member, member_folder(output, index))
    model.save_manifest(output)


def _training_solutions(recipe: Recipe, split: Split, workdir: Workdir) -> list[Solution]:
    """The labelled solutions of `reward.steps` whose prompts are on the training side."""
    assert recipe.reward.steps is not None
    reading = read_solutions(recipe.reward.steps)
    report_reading(reading, workdir.reporter)
    return [solution for solution in reading.records if split[solution.prompt].side == "train"]


def _measure_gold_judge(
    setup: Setup, given: RewardInput, comparisons: Sequence[Comparison], workdir: Workdir
) -> RewardReport | None:
    """The accuracy of the model in the stage's output, on votes that it did not learn. None if none has a winner."""
    split = given.split
    folder = as_plain_model(workdir.output, given.base, workdir.folder)
    model = RewardModel.load(ModelSource(name=GOLD_JUDGE.title, folder=folder, identity=""), setup.hardware)
    unseen = split.select(comparisons, *MEASURED)
    families = [split[comparison.prompt].family for comparison in unseen]
    unseen = with_tools_offered(unseen, setup.recipe.environment)
    report = evaluate_scorer(ModelScorer(model, raw=True), unseen, families, workdir.reporter)
    workdir.reporter.say(f"  {report or 'No held-out pair has a winner.'}")
    return report
