"""Measuring a round's reward: on unseen votes, on benchmarks, and with probes for ways to game it.

This stage only measures. `gate.py` then decides from the evidence whether the reward may be trained against.
A probe is a change that makes an answer no better, such as padding, and so should not raise its score.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.records import Comparison, on_criterion
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.solutions import read_solutions
from rlhf_core.data.splits.sides import MEASURED, Split, round_robin
from rlhf_core.data.splits.unseen import TrainingPrompts, unseen_votes
from rlhf_core.environments.environment import with_tools_offered
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rewards.accuracy import RewardReport, evaluate_scorer
from rlhf_core.evaluation.rewards.evidence import (
    Measurement,
    RewardEvidence,
    Votes,
    anchor_gaps,
    measure,
    step_accuracy,
)
from rlhf_core.evaluation.rewards.probes import PROBED_ANSWERS, ProbedAnswer, run_probes
from rlhf_core.evaluation.rewards.ratings import p_value_beyond_prompts
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.kind import Judge
from rlhf_core.judges.model import ModelScorer, reward_model_of
from rlhf_core.judges.registry import load_judge
from rlhf_core.models.storage.source import read_notes
from rlhf_core.recipe import Recipe
from rlhf_core.reward.ensemble import Ensemble
from rlhf_core.reward.process import ProcessModel
from rlhf_core.rounds.outputs import report_reading
from rlhf_core.rounds.setup import Setup
from rlhf_core.runtime.reporter import Reporter

ANCHOR_COMPARISONS = 256  # the size of the anchor set: the fixed votes on which every round's reward is measured


@dataclass(frozen=True)
class MeasureInput:
    """The reward to measure, the data to measure it on, and what is known of its training."""

    reward: Judge  # a reward model, or any other judge that serves as the reward
    split: Split  # says which prompts are for training, held out, for validation and for the test
    samples: Sequence[ProbedAnswer]  # the answers that the probes alter
    comparisons: Sequence[Comparison] | None  # the round's votes, of every part of the split
    training: TrainingPrompts | None = None  # the split that the reward model was trained with, if that is known
    trained_elsewhere: bool = False  # True for a reward model whose training data is not known
    # The reward model's own data, given only if the round has no votes. Its held-back part is then measured on.
    training_comparisons: Sequence[Comparison] | None = None
    first_comparisons: Sequence[Comparison] | None = None  # the first round's votes, from which the anchor set is taken


def is_probed(recipe: Recipe) -> bool:
    """Whether probes are run on the reward.

    A method such as DPO optimises against no reward, and its implicit reward is slow to probe. That one is probed only
    if `reward.gate.probes` sets a limit.
    """
    return recipe.optimize.needs_reward or bool(recipe.reward.gate.probes)


def measure_reward(setup: Setup, given: MeasureInput, reporter: Reporter) -> RewardEvidence:
    """Measure the reward in every way that the recipe and the data allow, and report a summary."""
    recipe = setup.recipe
    context = setup.judge_context(given.reward.identity)
    # Calibration reads score gaps as log-odds, which holds for raw scores and not for normalised rewards.
    judge = load_judge(given.reward.settings, replace(context, raw=True))
    if recipe.optimize.method.needs_pairs and given.comparisons:
        given = replace(given, comparisons=[pair for pair in given.comparisons if pair.share_good is None])
    votes = _votes_to_measure_on(given, reporter)
    evidence = RewardEvidence(name=given.reward.name, has_votes=votes is not None)
    if votes is not None:
        votes = _with_tools(votes, recipe)
        evidence.heldout = measure(judge, votes, reporter)
        evidence.criteria = _accuracy_by_criterion(judge, votes)
        if isinstance(judge, Scorer) and given.comparisons:
            training = given.split.select(given.comparisons, "train")
            evidence.p_beyond_prompts = p_value_beyond_prompts(
                judge, votes.comparisons, votes.families, training, reporter
            )
    if given.reward.settings.classifier:
        folder = setup.catalog.resolve(given.reward.settings.classifier).folder
        evidence.earlier_failures = read_notes(folder, "gate").get("failures", [])
    if given.first_comparisons is not None:
        evidence.anchor_gaps = anchor_gaps(
            judge, _with_tools(_anchor_set(given.split, given.first_comparisons), recipe)
        )

    model = reward_model_of(judge)
    if recipe.reward.steps and isinstance(model, ProcessModel):
        solutions = read_solutions(recipe.reward.steps).records
        heldout = [solution for solution in solutions if given.split[solution.prompt].side in MEASURED]
        families = [given.split[solution.prompt].family for solution in heldout]
        evidence.has_steps = True
        evidence.steps = step_accuracy(model, heldout, families)
        reporter.say(f"  Step accuracy: {evidence.steps or 'not measurable'}, on {len(heldout):,} held-out solutions.")
    if is_probed(recipe):
        evidence.probes = run_probes(judge, given.samples[:PROBED_ANSWERS], reporter)
    benchmarks = recipe.reward.gate.benchmarks
    evidence.benchmarks = {
        name: _measure_benchmark(judge, source, given, reporter) for name, source in benchmarks.items()
    }

    for line in summary_lines(evidence):
        reporter.say(f"  {line}")
    reporter.metrics(evidence.metrics())
    return evidence


def summary_lines(evidence: RewardEvidence) -> list[str]:
    """One line with the accuracy and any probes that fool the reward, then one for each criterion and benchmark."""
    accuracy = evidence.heldout.report if evidence.heldout else ""
    headline = f"{accuracy} {evidence.weakness}".strip()
    lines = [headline] if headline else []
    if evidence.heldout and evidence.heldout.unscored:
        lines.append(f"It gave {evidence.heldout.unscored:,} answer(s) no score, and their pairs are left out.")
    lines += [f"On {name}: {report}" for name, report in evidence.criteria.items() if report]
    for name, measurement in evidence.benchmarks.items():
        bench = measurement.bench
        missing = f", without {len(bench.missing)} of its subsets" if bench.missing else ""
        lines.append(f"On {name}: {bench.score:.1%}{missing}")
    return lines


def _votes_to_measure_on(given: MeasureInput, reporter: Reporter) -> Votes | None:
    """The votes on held-out and validation prompts, without any that the reward learned or that the test needs.

    They come from the round's votes or, if it has none, from the reward model's own data. None if there are neither.
    """
    if given.comparisons is not None:
        split = given.split
        comparisons = given.comparisons
        if given.trained_elsewhere:
            reporter.say("  What it was trained on is not known. If on these votes, its accuracy flatters it.")
    elif given.training_comparisons is not None:
        split = given.training.split if given.training else Split()
        comparisons = given.training_comparisons
    else:
        return None
    # A reward model from another recipe has another split, which may use the same prompt for something else.
    test_prompts = {row.prompt for row in given.split.prompts if row.side == "test" and row.in_pool}
    measurable = [vote for vote in split.select(comparisons, *MEASURED) if vote.prompt not in test_prompts]
    return _with_families(split, unseen_votes(measurable, given.training).comparisons)


def _with_families(split: Split, comparisons: list[Comparison]) -> Votes:
    """Pair each comparison with its prompt's family of near-duplicates, which count as one piece of evidence."""
    return Votes(comparisons, [split[comparison.prompt].family for comparison in comparisons])


def _with_tools(votes: Votes, recipe: Recipe) -> Votes:
    return replace(votes, comparisons=with_tools_offered(votes.comparisons, recipe.environment))


def _anchor_set(split: Split, first_comparisons: Sequence[Comparison]) -> Votes:
    """A fixed few of the first round's held-out votes, on which the rounds' rewards can be set side by side."""
    heldout = split.select(first_comparisons, "heldout")
    chosen = round_robin(heldout, lambda comparison: split[comparison.prompt].family, ANCHOR_COMPARISONS)
    return _with_families(split, chosen)


def _accuracy_by_criterion(judge: Scorer | Comparer, votes: Votes) -> dict[str, RewardReport | None]:
    """The accuracy of each criterion's models on that criterion's votes. Empty for a reward without criteria."""
    ensemble = reward_model_of(judge)
    if not isinstance(ensemble, Ensemble):
        return {}
    prompts = [comparison.prompt for comparison in votes.comparisons]
    family_of = dict(zip(prompts, votes.families, strict=True))
    reports = {}
    for criterion in ensemble.manifest.blend.criteria:
        comparisons = on_criterion(votes.comparisons, criterion)
        families = [family_of[comparison.prompt] for comparison in comparisons]
        scorer = ModelScorer(ensemble.only(criterion), raw=True)
        reports[criterion] = evaluate_scorer(scorer, comparisons, families)
    return reports


def _measure_benchmark(
    judge: Scorer | Comparer, source: PreferenceSource, given: MeasureInput, reporter: Reporter
) -> Measurement:
    """Measure on one of `reward.gate.benchmarks`, without the prompts that are trained on or kept for the test."""
    reading = read_preferences(source)
    report_reading(reading, reporter)
    unseen = unseen_votes(reading.records, given.training)
    if unseen.note:
        reporter.say(f"  {source.source}: {unseen.note}")
    test_prompts = {row.prompt for row in given.split.prompts if row.side == "test" and row.in_pool}
    comparisons = [comparison for comparison in unseen.comparisons if comparison.prompt not in test_prompts]
    left_out = len(unseen.comparisons) - len(comparisons)
    if left_out:
        reporter.say(f"  {source.source}: {left_out:,} comparisons on test prompts are left out.")
    measurement = measure(judge, Votes.of(comparisons), reporter)
    if measurement is None:
        raise InputError(f"No unseen pair in {source.source} has a winner. Remove it from `reward.gate.benchmarks`.")
    return measurement
