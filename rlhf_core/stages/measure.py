"""Measuring a round's reward: on unseen votes, on benchmarks, and with probes for ways to game it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.records import Comparison, on_criterion
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.solutions import read_solutions
from rlhf_core.data.splits import MEASURED, Split, round_robin
from rlhf_core.errors import InputError
from rlhf_core.evaluation.probes import PROBED_ANSWERS, Sample, run_probes
from rlhf_core.evaluation.reward_evidence import Measurement, RewardEvidence, Votes, anchor_gaps, measure, step_accuracy
from rlhf_core.evaluation.reward_report import RewardReport, evaluate_scorer
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.model import ModelScorer, reward_model_of
from rlhf_core.judges.registry import Judge, load_judge
from rlhf_core.recipe import Recipe
from rlhf_core.reporter import Reporter
from rlhf_core.reward.ensemble import Ensemble
from rlhf_core.reward.process import ProcessModel
from rlhf_core.stages.records import report_reading
from rlhf_core.stages.setup import Setup
from rlhf_core.stages.unseen import TrainingPrompts, unseen_votes

ANCHORS = 256


@dataclass(frozen=True)
class MeasureInput:
    reward: Judge
    split: Split
    samples: Sequence[Sample]  # the answers that the probes alter
    comparisons: Sequence[Comparison] | None  # the round's votes, of all sides
    training: TrainingPrompts | None = None  # of the reward, if it is a model whose training is known
    trained_elsewhere: bool = False  # it is a model whose training is not known
    training_comparisons: Sequence[Comparison] | None = None  # the votes that it was made with, if the round has none
    first_comparisons: Sequence[Comparison] | None = None  # the first round's. Every round's reward scores the same few


def is_probed(recipe: Recipe) -> bool:
    """Whether probes are run. Nothing is optimised against an implicit reward, and probing one is slow."""
    return recipe.optimize.needs_reward or bool(recipe.reward.gate.probes)


def measure_reward(setup: Setup, given: MeasureInput, reporter: Reporter) -> RewardEvidence:
    """Gather all the evidence that the gate and the reward's report read."""
    recipe = setup.recipe
    judge = load_judge(given.reward.settings, replace(setup.judge_context(given.reward.identity), raw=True))
    votes = _unseen_votes(given, reporter)
    evidence = RewardEvidence(name=given.reward.name, has_votes=votes is not None)
    if votes is not None:
        evidence.heldout = measure(judge, votes, reporter)
        evidence.criteria = _by_criterion(judge, votes)
    if given.first_comparisons is not None:
        evidence.anchor_gaps = anchor_gaps(judge, _anchors(given.split, given.first_comparisons))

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
    evidence.benchmarks = {name: _benchmark(judge, source, given, reporter) for name, source in benchmarks.items()}

    for line in summary_lines(evidence):
        reporter.say(f"  {line}")
    reporter.metrics(evidence.metrics())
    return evidence


def summary_lines(evidence: RewardEvidence) -> list[str]:
    """The accuracy with any weakness beside it, and then a line for each criterion and benchmark."""
    accuracy = evidence.heldout.report if evidence.heldout else ""
    headline = f"{accuracy} {evidence.weakness}".strip()
    lines = [headline] if headline else []
    lines += [f"On {name}: {report}" for name, report in evidence.criteria.items() if report]
    for name, measurement in evidence.benchmarks.items():
        bench = measurement.bench
        missing = f", without {len(bench.missing)} of its subsets" if bench.missing else ""
        lines.append(f"On {name}: {bench.score:.1%}{missing}")
    return lines


def _unseen_votes(given: MeasureInput, reporter: Reporter) -> Votes | None:
    """The round's votes that the reward did not learn. If the round has none, those held back from its training."""
    training_split = given.training.split if given.training else Split()
    if given.comparisons is not None:
        split = given.split
        comparisons = given.comparisons
        if given.trained_elsewhere:
            reporter.say("  What it was trained on is not known. If on these votes, its accuracy flatters it.")
    elif given.training_comparisons is not None:
        split = training_split
        comparisons = given.training_comparisons
    else:
        return None
    off_limits = {row.prompt for row in given.split.pool("test")}
    off_limits |= {row.prompt for row in training_split.prompts if row.side == "train"}
    measurable = split.select(comparisons, *MEASURED)
    return _with_families(split, [comparison for comparison in measurable if comparison.prompt not in off_limits])


def _with_families(split: Split, comparisons: list[Comparison]) -> Votes:
    return Votes(comparisons, [split[comparison.prompt].family for comparison in comparisons])


def _anchors(split: Split, first_comparisons: Sequence[Comparison]) -> Votes:
    """A fixed few of the first round's held-out votes, on which the rounds' rewards can be set side by side."""
    heldout = split.select(first_comparisons, "heldout")
    return _with_families(split, round_robin(heldout, lambda comparison: split[comparison.prompt].family, ANCHORS))


def _by_criterion(judge: Scorer | Comparer, votes: Votes) -> dict[str, RewardReport | None]:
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
        reports[criterion] = evaluate_scorer(ModelScorer(ensemble.only(criterion), raw=True), comparisons, families)
    return reports


def _benchmark(
    judge: Scorer | Comparer, source: PreferenceSource, given: MeasureInput, reporter: Reporter
) -> Measurement:
    """Measure on one of `reward.gate.benchmarks`, without the prompts that are trained on or kept for the test."""
    reading = read_preferences(source)
    report_reading(reading, reporter)
    unseen = unseen_votes(reading.records, given.training)
    if unseen.note:
        reporter.say(f"  {source.source}: {unseen.note}")
    test_prompts = {row.prompt for row in given.split.pool("test")}
    comparisons = [comparison for comparison in unseen.comparisons if comparison.prompt not in test_prompts]
    on_test_side = len(unseen.comparisons) - len(comparisons)
    if on_test_side:
        reporter.say(f"  {source.source}: {on_test_side:,} comparisons on test prompts are left out.")
    measurement = measure(judge, Votes.of(comparisons), reporter)
    if measurement is None:
        raise InputError(f"No unseen pair in {source.source} has a winner. Remove it from `reward.gate.benchmarks`.")
    return measurement
