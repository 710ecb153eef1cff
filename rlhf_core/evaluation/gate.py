"""Whether a reward model is good enough to optimise against. What is required and cannot be measured fails."""

from collections.abc import Iterator, Mapping

from rlhf_core.evaluation.reward_evidence import RewardEvidence
from rlhf_core.evaluation.reward_report import RewardReport
from rlhf_core.evaluation.settings import GateSettings

REMEDY = (
    "Add preferences or raise `collect.prompts`, try another `reward.model`, or look for noise in the labels. "
    "To optimise against it anyway, use `--set reward.gate.enabled=false`."
)
DPO_REMEDY = (
    "Add preferences, raise `optimize.steps` or `optimize.learning_rate`, or look for noise in the labels. "
    "To test the policy anyway, use `--set reward.gate.enabled=false`."
)


def gate_failures(evidence: RewardEvidence, settings: GateSettings, *, learned: bool = True) -> list[str]:
    """The reasons to refuse, whether or not the gate is enabled.

    A reward that is not `learned` from preferences, such as a checker, need not agree with them unless a floor says so.
    """
    failures = []
    if evidence.criteria:  # they may rightly disagree, so each faces its own votes
        for name, report in evidence.criteria.items():
            failures += [f"on {name}, {failure}" for failure in chance_failures(report, settings)]
    elif learned and evidence.has_votes:
        failures += chance_failures(evidence.heldout.report if evidence.heldout else None, settings)
    if evidence.has_steps and evidence.steps is None:
        failures.append("the held-out solutions lack right or wrong steps, so it cannot be measured")
    elif evidence.steps and evidence.steps.low <= 0.5:
        failures.append(f"step accuracy {evidence.steps} is not above chance with 95% confidence")
    return failures + [failure for failure in _limits(evidence, settings) if failure]


def gate_tests_anything(evidence: RewardEvidence, settings: GateSettings, *, learned: bool) -> bool:
    return (learned and evidence.has_votes) or evidence.has_steps or bool(list(_limits(evidence, settings)))


def judge_failures(report: RewardReport | None, settings: GateSettings) -> list[str]:
    """A `holdout` judge is not optimised against, so it faces only the tests of accuracy."""
    floor = report and settings.min_accuracy and _check("`accuracy`", report.accuracy.value, settings.min_accuracy)
    return chance_failures(report, settings) + ([floor] if floor else [])


def chance_failures(report: RewardReport | None, settings: GateSettings) -> list[str]:
    if report is None:
        return ["no held-out pair has a winner, so it cannot be measured"]
    failures = []
    if report.accuracy.low <= 0.5:
        failures.append(f"accuracy {report.accuracy} is not above chance with 95% confidence")
    if settings.length_balanced and report.length_balanced is None:
        failures.append("length alone explains every label (if that is meant, set `reward.gate.length_balanced` false)")
    elif settings.length_balanced and report.length_balanced and report.length_balanced.low <= 0.5:
        failures.append(f"length-balanced accuracy {report.length_balanced} is not above chance with 95% confidence")
    return failures


def _limits(evidence: RewardEvidence, settings: GateSettings) -> Iterator[str | None]:
    heldout = evidence.heldout
    reports = {f"on {name}, ": own for name, own in evidence.criteria.items()}
    for key, limit in settings:
        if key == "min_anchor_accuracy" and limit is not None:
            yield _check("`anchor_accuracy`", evidence.anchor_accuracy, limit)
        elif key.startswith(("min_", "max_")) and limit is not None:
            for where, report in (reports or {"": heldout.report if heldout else None}).items():
                figure = report.figures()[key[4:]] if report else None
                yield _check(f"{where}`{key[4:]}`", figure, limit, floor=key.startswith("min_"))
    rises = {name: probe.rises.value for name, probe in evidence.probes.items()}
    for probe, limit in settings.probes.items():
        yield _check(f"the share of scores that {probe} raises", rises.get(probe), limit, floor=False)
    slices = heldout.slices if heldout else {}
    for column, floors in settings.slices.items():
        known = {value: own.accuracy.value for value, own in slices.get(column, {}).items()}
        for value, limit in floors.items():
            yield _check(f"accuracy where {column} is '{value}'", known.get(value), limit, among=known or slices)
    for name, benchmark in settings.benchmarks.items():
        bench = evidence.benchmarks[name].bench
        if benchmark.min_score is not None and bench.missing:
            yield f"{name} lacks {len(bench.missing)} subsets, so it has no overall score (`min_parts` needs none)"
        elif benchmark.min_score is not None:
            yield _check(f"the score on {name}", bench.score, benchmark.min_score)
        parts = bench.subsets | bench.sections
        for part, limit in benchmark.min_parts.items():
            yield _check(f"the score on '{part}' of {name}", parts.get(part), limit, among=parts)


def _check(
    what: str, value: float | None, limit: float, *, floor: bool = True, among: Mapping[str, object] | None = None
) -> str | None:
    if value is None:
        return f"{what} has a limit and could not be measured" + (f" (there are {', '.join(among)})" if among else "")
    if value < limit if floor else value > limit:
        return f"{what} is {value:.3f}, {'below its floor' if floor else 'above its limit'} of {limit:g}"
    return None
