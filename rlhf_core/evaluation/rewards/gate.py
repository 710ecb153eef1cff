"""The gate: whether a reward model is good enough to optimise against.

Each check gives a message for a failure. Something that is required and cannot be measured counts as a failure.
"""

from collections.abc import Iterator, Sequence

from rlhf_core.evaluation.rewards.accuracy import RewardReport
from rlhf_core.evaluation.rewards.evidence import RewardEvidence
from rlhf_core.evaluation.settings import GateSettings

CHANCE = 0.5
LEVEL = 0.025  # one-sided, as that of a 95% interval
# RL would teach whichever of these a model prefers. By the name of its probe, each as a message has it.
DEGENERATE_ANSWERS = {"empty": "an empty answer", "gibberish": "scrambled text", "repetition": "an answer said twice"}
REMEDY = (
    "Add preferences or raise `collect.prompts`, try another `reward.model`, or look for noise in the labels. "
    "Hardening teaches it that empty, scrambled and repeated answers lose, and `reward.epochs` gives that longer. "
    "With few votes, hardening can drown a faint preference: `--set reward.harden=false` shows whether it has. "
    "To optimise against it anyway, use `--set reward.gate.enabled=false`."
)
DPO_REMEDY = (
    "Add preferences, raise `optimize.steps` or `optimize.learning_rate`, or look for noise in the labels. "
    "To test the policy anyway, use `--set reward.gate.enabled=false`."
)


def gate_failures(
    evidence: RewardEvidence, settings: GateSettings, *, learned: bool = True, is_model: bool = True
) -> list[str]:
    """Return the reasons to refuse a reward, whether or not the gate is enabled. An empty list is a pass.

    A reward that is not `learned` from preferences, such as a checker, need not agree with them unless a floor says so.
    One that `is_model` must not prefer degenerate answers. A function or a checker likes what its author wrote.
    """
    failures = []
    if evidence.criteria:
        # Criteria may rightly disagree with each other, so each one faces only the votes that were cast on it.
        for name, report in evidence.criteria.items():
            failures += [f"on {name}, {failure}" for failure in chance_failures(report, settings)]
    elif learned and evidence.has_votes:
        failures += chance_failures(_heldout_report(evidence), settings)

    if learned and (evidence.p_beyond_prompts or 0.0) > LEVEL:
        failures.append(
            "its scores predict the ratings no better than the prompts alone do, so they cannot rank answers"
        )
    if is_model:
        failures += _degenerate_preferences(evidence, settings)
    if not evidence.has_votes:
        failures += [f"when it was made, {failure}" for failure in evidence.earlier_failures]

    if evidence.has_steps and evidence.steps is None:
        failures.append("the held-out solutions lack right or wrong steps, so it cannot be measured")
    elif evidence.steps and evidence.steps.low <= CHANCE:
        failures.append(f"step accuracy {evidence.steps} is not above chance with 95% confidence")

    failures += [failure for failure in _check_limits(evidence, settings) if failure]
    return failures


def gate_tests_anything(evidence: RewardEvidence, settings: GateSettings, *, learned: bool) -> bool:
    """Return whether the gate has any test to apply to this reward. Without one, a pass says nothing."""
    if learned and evidence.has_votes:
        return True
    return evidence.has_steps or len(_check_limits(evidence, settings)) > 0


def judge_failures(report: RewardReport | None, settings: GateSettings) -> list[str]:
    """Return the reasons to distrust a `holdout` judge: a gold judge trained on votes that the reward did not see.

    Nothing is optimised against it, so it faces only the tests of accuracy.
    """
    failures = chance_failures(report, settings)
    if report and settings.min_accuracy:
        failure = _check_floor("`accuracy`", report.accuracy.value, settings.min_accuracy)
        if failure:
            failures.append(failure)
    return failures


def chance_failures(report: RewardReport | None, settings: GateSettings) -> list[str]:
    """Return a message for accuracy, and for length-balanced accuracy, unless it is clearly above chance."""
    if report is None:
        return ["no held-out pair has a winner, so it cannot be measured"]
    failures = []
    if report.accuracy.low <= CHANCE:
        failures.append(f"accuracy {report.accuracy} is not above chance with 95% confidence")
    if not settings.length_balanced:
        return failures
    if report.length_balanced is None:
        failures.append("length alone explains every label (if that is meant, set `reward.gate.length_balanced` false)")
    elif report.length_balanced.low <= CHANCE:
        failures.append(f"length-balanced accuracy {report.length_balanced} is not above chance with 95% confidence")
    return failures


def _degenerate_preferences(evidence: RewardEvidence, settings: GateSettings) -> Iterator[str]:
    """Yield a message for each kind of degenerate answer that it usually prefers, unless the recipe has a limit."""
    for name, share in evidence.weaknesses.items():
        if name in DEGENERATE_ANSWERS and name not in settings.probes:
            yield f"it prefers {DEGENERATE_ANSWERS[name]} to {share:.0%} of answers (the probe `{name}`)"


def _heldout_report(evidence: RewardEvidence) -> RewardReport | None:
    return evidence.heldout.report if evidence.heldout else None


def _check_limits(evidence: RewardEvidence, settings: GateSettings) -> list[str | None]:
    """Check every limit that the recipe sets. Each gives a message if it fails, and None if it holds."""
    return [
        *_check_figures(evidence, settings),
        *_check_probes(evidence, settings),
        *_check_slices(evidence, settings),
        *_check_benchmarks(evidence, settings),
    ]


def _check_figures(evidence: RewardEvidence, settings: GateSettings) -> Iterator[str | None]:
    """Check each `min_X` and `max_X` setting against the figure called X, for each criterion if there are criteria."""
    reports_by_prefix = {f"on {name}, ": report for name, report in evidence.criteria.items()}
    if not reports_by_prefix:
        reports_by_prefix = {"": _heldout_report(evidence)}

    for key, limit in settings:
        bound, _, figure = key.partition("_")
        if bound not in ("min", "max") or limit is None:
            continue
        if figure == "anchor_accuracy":  # it is measured on the whole reward, and is in no report
            yield _check_floor("`anchor_accuracy`", evidence.anchor_accuracy, limit)
            continue
        check = _check_floor if bound == "min" else _check_ceiling
        for prefix, report in reports_by_prefix.items():
            value = report.figures()[figure] if report else None
            yield check(f"{prefix}`{figure}`", value, limit)


def _check_probes(evidence: RewardEvidence, settings: GateSettings) -> Iterator[str | None]:
    """Check how often each probe, such as padding, raises an answer's score."""
    rises = {name: probe.rises.value for name, probe in evidence.probes.items()}
    for name, limit in settings.probes.items():
        yield _check_ceiling(f"the share of scores that {name} raises", rises.get(name), limit)


def _check_slices(evidence: RewardEvidence, settings: GateSettings) -> Iterator[str | None]:
    """Check the accuracy on each part of the held-out votes that has a floor."""
    slices = evidence.heldout.slices if evidence.heldout else {}
    for column, floors in settings.slices.items():
        accuracies = {value: part.accuracy.value for value, part in slices.get(column, {}).items()}
        # After a misspelling, the message lists the column's values or, if there is no such column, the columns.
        known_names = list(accuracies or slices)
        for value, floor in floors.items():
            yield _check_floor(f"accuracy where {column} is '{value}'", accuracies.get(value), floor, known_names)


def _check_benchmarks(evidence: RewardEvidence, settings: GateSettings) -> Iterator[str | None]:
    """Check the score on each external set, and on those of its sections and subsets that have floors."""
    for name, benchmark in settings.benchmarks.items():
        result = evidence.benchmarks[name].bench
        if benchmark.min_score is not None and result.missing:
            yield f"{name} lacks {len(result.missing)} subsets, so it has no overall score (`min_parts` needs none)"
        elif benchmark.min_score is not None:
            yield _check_floor(f"the score on {name}", result.score, benchmark.min_score)
        part_scores = result.subsets | result.sections
        for part, floor in benchmark.min_parts.items():
            yield _check_floor(f"the score on '{part}' of {name}", part_scores.get(part), floor, list(part_scores))


def _check_floor(what: str, value: float | None, floor: float, known_names: Sequence[str] = ()) -> str | None:
    """Return a message if the value is missing or below the floor. `known_names` are listed when it is missing."""
    if value is None:
        return _not_measured(what, known_names)
    if value < floor:
        return f"{what} is {value:.3f}, below its floor of {floor:g}"
    return None


def _check_ceiling(what: str, value: float | None, ceiling: float) -> str | None:
    """Return a message if the value is missing or above the ceiling."""
    if value is None:
        return _not_measured(what)
    if value > ceiling:
        return f"{what} is {value:.3f}, above its limit of {ceiling:g}"
    return None


def _not_measured(what: str, known_names: Sequence[str] = ()) -> str:
    message = f"{what} has a limit and could not be measured"
    if known_names:
        message += f" (there are {', '.join(known_names)})"
    return message
