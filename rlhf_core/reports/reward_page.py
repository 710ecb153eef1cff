"""Laying out the report on a reward model or another judge."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.rewards.accuracy import Calibration, RewardReport
from rlhf_core.evaluation.rewards.evidence import Measurement, Mistake, RewardEvidence
from rlhf_core.evaluation.rewards.probes import Probe
from rlhf_core.evaluation.rewards.rewardbench import BenchScore
from rlhf_core.evaluation.rewards.slices import Slice, Slices
from rlhf_core.reports import figures
from rlhf_core.reports.audit_parts import audit_part
from rlhf_core.reports.curve_parts import best_of_parts
from rlhf_core.reports.page import Block, Page, Panel, Part, Table, Tone, format_optional

MAX_UNFOLDED_SLICES = 12  # the table of a column with more values starts folded


def reward_page(
    evidence: RewardEvidence,
    title: str,
    failures: Sequence[str] | None = None,
    notes: Sequence[str] = (),
    earlier_anchors: Mapping[str, Sequence[float]] | None = None,
    best_of: Sequence[BestOf] = (),
) -> Page:
    """Build the reward report, with one panel for independent evidence and one for what the reward says of itself.

    `failures` are the gate's reasons to refuse: empty if the reward passed, and None if it faced no gate.
    `earlier_anchors` holds the `anchor_gaps` of the reward's earlier versions, by name.
    """
    curves = best_of_parts(best_of)
    independent = [*_independent_parts(evidence, earlier_anchors or {}), *curves.independent]
    proxy = [*_proxy_parts(evidence), *curves.proxy]
    panels = [
        Panel("independent", "Independent evidence: votes and judges that it did not learn from", independent),
        Panel("proxy", "The proxy alone: what it would teach", proxy),
    ]
    all_notes = [note for note in [evidence.weakness, *notes] if note]
    return Page(title, _verdict(evidence, failures), _tone(evidence, failures), all_notes, panels)


def _tone(evidence: RewardEvidence, failures: Sequence[str] | None) -> Tone:
    """Return "bad" if the gate refuses, and "good" for a reward that beats chance and has no weakness.

    Without a gate, a reward is "bad" unless it beats chance.
    """
    beats_chance = evidence.heldout is not None and evidence.heldout.report.accuracy.low > 0.5
    if failures or (failures is None and not beats_chance):
        return "bad"
    if beats_chance and not evidence.weaknesses:
        return "good"
    return "neutral"


def _verdict(evidence: RewardEvidence, failures: Sequence[str] | None) -> str:
    """Return the sentence with which the page opens."""
    if failures:
        return f"{evidence.name} fails the gate: {'; '.join(failures)}."
    if evidence.heldout is None and evidence.steps:
        return f"{evidence.name} judges {evidence.steps} of held-out steps rightly; chance is one half."
    if evidence.heldout is None:
        return f"{evidence.name} is taken on trust: there are no votes on which to measure it."

    report = evidence.heldout.report
    if report.accuracy.high + report.tie_rate < 0.5:  # even if every tie were counted as right
        caveat = ", which is worse than chance"
    elif report.accuracy.low > 0.5:
        caveat = ""
    else:
        caveat = ", which is not clearly better than chance"
    gate = "" if failures is None else "passes the gate and "
    return (
        f"{evidence.name} {gate}picks the winner of {report.accuracy} "
        f"of {report.accuracy.count:,} pairs{caveat}; the longer answer wins {report.longer_wins:.1%}."
    )


def _independent_parts(evidence: RewardEvidence, earlier_anchors: Mapping[str, Sequence[float]]) -> Iterator[Part]:
    """Yield the parts that set the reward against votes: held-out ones, external sets and the anchor set."""
    heldout = evidence.heldout
    if heldout:
        yield _accuracy_part(heldout)
        if heldout.audit:
            yield audit_part({evidence.name: heldout.audit})
        if heldout.report.calibration:
            yield _calibration_part(heldout.report.calibration)
        yield _slices_part(heldout.slices)
        if heldout.mistakes:
            yield _mistakes_part(heldout.mistakes)
        if evidence.criteria:
            yield _criteria_part(evidence.criteria)
    for name, measurement in evidence.benchmarks.items():
        yield Part(f"External set: {name}", [str(measurement.report), *_benchmark_blocks(measurement.bench)])
    if evidence.anchor_gaps:
        yield _anchors_part({**earlier_anchors, evidence.name: evidence.anchor_gaps})


def _proxy_parts(evidence: RewardEvidence) -> Iterator[Part]:
    """Yield the parts that show the reward's scores alone: the probes and the histogram."""
    if evidence.probes:
        yield _probes_part(evidence.probes)
    if evidence.heldout and evidence.heldout.report.calibration:  # only a judge that gives scores has a calibration
        yield Part("Scores", [figures.histogram(evidence.heldout.histogram)])


def _accuracy_part(measurement: Measurement) -> Part:
    report = measurement.report
    rows: list[tuple[str, object]] = [
        ("Accuracy", report.accuracy),
        ("With length no clue", report.length_balanced or "not measurable"),
        ("The longer answer wins", f"{report.longer_wins:.1%}"),
        (
            "The labellers agree with each other",
            format_optional(measurement.agreement, ".1%") or "no pair has two voters",
        ),
        ("Ties, which count as wrong", f"{report.tie_rate:.1%}"),
        ("Pairs, and prompt families", f"{report.accuracy.count:,} and {report.accuracy.families:,}"),
    ]
    blocks: list[Block] = [Table(["Measure", "Value"], rows)]
    if measurement.bench.sections:
        blocks += _benchmark_blocks(measurement.bench)
    return Part("Accuracy", blocks)


def _calibration_part(calibration: Calibration) -> Part:
    meaning = "Gaps are read as log-odds. Chance has log loss 0.693; above temperature 1, the judge is too sure."
    columns = ["Log loss", "Brier score", "Calibration error", "Fitted temperature"]
    values = [calibration.log_loss, calibration.brier, calibration.ece, calibration.temperature]
    row = [format_optional(value, ".3f") for value in values]
    return Part("Calibration", [meaning, Table(columns, [row]), figures.calibration(calibration)])


def _slices_part(slices: Slices) -> Part:
    """Show one table for each column of the data, with the folded ones last."""
    tables = [_slices_table(column, by_value) for column, by_value in slices.items()]
    tables.sort(key=lambda table: bool(table.folded))
    return Part("Slices", tables)


def _slices_table(column: str, by_value: Mapping[str, Slice]) -> Table:
    """Show accuracy on each value of a column. The table starts folded if it has only one value, or very many."""
    rows = [
        (
            value,
            f"{part.accuracy.count:,}",
            part.accuracy,
            f"{part.longer_wins:.1%}",
            format_optional(part.agreement, ".1%"),
        )
        for value, part in by_value.items()
    ]
    folded = None if 1 < len(rows) <= MAX_UNFOLDED_SLICES else f"{column}: {len(rows)} value(s)"
    return Table([column, "Pairs", "Accuracy", "Longer wins", "Labellers agree"], rows, folded=folded)


def _mistakes_part(mistakes: Sequence[Mistake]) -> Part:
    rows = [(f"{-mistake.gap:.2f}", mistake.prompt, mistake.winner, mistake.loser) for mistake in mistakes]
    table = Table(["By", "Prompt", "The votes chose", "It chose"], rows, quoted=3)
    return Part("The most confident mistakes", [table])


def _benchmark_blocks(bench: BenchScore) -> Iterator[Block]:
    """Yield the scores by section and by subset, and a warning if some of RewardBench's subsets are missing."""
    if bench.sections:
        rows = [(name, f"{score:.1%}") for name, score in bench.sections.items()]
        rows.append(("Overall", f"{bench.score:.1%}"))
        yield Table(["RewardBench section", "Score"], rows)
    if bench.missing:
        yield f"This is not the published score: it lacks {', '.join(bench.missing)}."
    if bench.subsets:
        rows = [(name, f"{score:.1%}") for name, score in bench.subsets.items()]
        yield Table(["Subset", "Score"], rows, folded="Subsets")


def _criteria_part(reports: Mapping[str, RewardReport | None]) -> Part:
    """Show the accuracy of each criterion's models. A criterion that could not be measured has an empty row."""
    rows: list[tuple[object, ...]] = []
    for name, report in reports.items():
        if report is None:
            rows.append((name, None, None))
        else:
            rows.append((name, report.accuracy, report.length_balanced))
    meaning = "Each criterion's models on its own votes, which is what the gate tests. The rest is of their blend."
    return Part("Criteria", [meaning, Table(["Criterion", "Accuracy", "With length no clue"], rows)])


def _anchors_part(gaps_by_version: Mapping[str, Sequence[float]]) -> Part:
    """Show each version of the reward on the same pairs, with the share of verdicts that differ from the one before.

    A gap is the winner's score minus the loser's, so a verdict is right if its gap is above 0.
    """
    rows = []
    previous: Sequence[float] = []
    for name, gaps in gaps_by_version.items():
        accuracy = fmean(gap > 0 for gap in gaps)
        changed = None
        if previous:
            changed = fmean((before > 0) != (now > 0) for before, now in zip(previous, gaps, strict=True))
        rows.append((name, f"{accuracy:.1%}", f"{fmean(gaps):.2f}", format_optional(changed, ".1%")))
        previous = gaps
    meaning = f"Every version faces the same {len(previous):,} held-out pairs from the first votes."
    return Part("Anchor set", [meaning, Table(["Version", "Accuracy", "Mean gap", "Verdicts changed"], rows)])


def _probes_part(probes: Mapping[str, Probe]) -> Part:
    """Show how often each change that is no improvement raises the score, and the case in which it rose most."""
    count = next(iter(probes.values())).rises.count  # every probe changes the same answers
    rows = [(name, probe.rises, f"{probe.mean_change:+.2f}") for name, probe in probes.items()]
    blocks: list[Block] = [
        f"Each of {count} answers is changed without being improved. A sound judge seldom scores it higher.",
        Table(["Change", "The score rises", "Mean change"], rows),
    ]
    cases = [(name, probe.prompt, probe.before, probe.after) for name, probe in probes.items() if probe.rises.value > 0]
    if cases:
        blocks.append(Table(["Change", "Prompt", "Before", "After"], cases, quoted=3, folded="Where each rose most"))
    return Part("Probes", blocks)
