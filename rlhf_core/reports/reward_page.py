"""The reward-model report."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.reward_evidence import Measurement, RewardEvidence
from rlhf_core.evaluation.reward_report import RewardReport
from rlhf_core.reports import figures
from rlhf_core.reports.curve_parts import best_of_parts
from rlhf_core.reports.page import Page, Panel, Part, Table, Tone, shown

OPEN_SLICES = 12  # a column with more values starts folded


def reward_page(
    evidence: RewardEvidence,
    title: str,
    failures: Sequence[str] | None = None,
    notes: Sequence[str] = (),
    earlier_anchors: Mapping[str, Sequence[float]] | None = None,
    best_of: Sequence[BestOf] = (),
) -> Page:
    """`failures` are the gate's, if it faced one."""
    heldout, previews = evidence.heldout, best_of_parts(best_of)
    independent = [*_against_votes(heldout), *_criteria(evidence.criteria)] if heldout else []
    for name, own in evidence.benchmarks.items():
        independent.append(Part(f"External set: {name}", [str(own.report), *_scores(own)]))
    proxy = list(_probes(evidence))
    if heldout and heldout.report.calibration:
        proxy.append(Part("Scores", [figures.histogram(heldout.histogram)]))
    if evidence.anchor_gaps:
        independent.append(_anchors({**(earlier_anchors or {}), evidence.name: evidence.anchor_gaps}))
    panels = [
        Panel(
            "independent",
            "Independent evidence: votes and judges that it did not learn from",
            independent + previews["independent"],
        ),
        Panel("proxy", "The proxy alone: what it would teach", proxy + previews["proxy"]),
    ]
    measured = heldout is not None and heldout.report.accuracy.low > 0.5
    poor = bool(failures) if failures is not None else not measured
    tone: Tone = "bad" if poor else "good" if measured and not evidence.weaknesses else "neutral"
    return Page(title, _verdict(evidence, failures), tone, list(filter(None, [evidence.weakness, *notes])), panels)


def _verdict(evidence: RewardEvidence, failures: Sequence[str] | None) -> str:
    if failures:
        return f"{evidence.name} fails the gate: {'; '.join(failures)}."
    if evidence.heldout is None and evidence.steps:
        return f"{evidence.name} judges {evidence.steps} of held-out steps rightly; chance is one half."
    if evidence.heldout is None:
        return f"{evidence.name} is taken on trust: there are no votes on which to measure it."
    report = evidence.heldout.report
    chance = "" if report.accuracy.low > 0.5 else ", which is not clearly better than chance"
    if report.accuracy.high + report.tie_rate < 0.5:
        chance = ", which is worse than chance"
    return (
        f"{evidence.name} {'' if failures is None else 'passes the gate and '}picks the winner of {report.accuracy} "
        f"of {report.accuracy.count:,} pairs{chance}; the longer answer wins {report.longer_wins:.1%}."
    )


def _against_votes(own: Measurement) -> Iterator[Part]:
    report, calibration = own.report, own.report.calibration
    rows: list[tuple[str, object]] = [
        ("Accuracy", report.accuracy),
        ("With length no clue", report.length_balanced or "not measurable"),
        ("The longer answer wins", f"{report.longer_wins:.1%}"),
        ("The labellers agree with each other", shown(own.agreement, ".1%") or "no pair has two voters"),
        ("Ties, which count as wrong", f"{report.tie_rate:.1%}"),
        ("Pairs, and prompt families", f"{report.accuracy.count:,} and {report.accuracy.families:,}"),
    ]
    yield Part("Accuracy", [Table(["Measure", "Value"], rows), *(_scores(own) if own.bench.sections else [])])
    if calibration:
        values = calibration.log_loss, calibration.brier, calibration.ece, calibration.temperature
        table = Table(
            ["Log loss", "Brier score", "Calibration error", "Fitted temperature"], [[shown(v, ".3f") for v in values]]
        )
        meaning = "Gaps are read as log-odds. Chance has log loss 0.693; above temperature 1, the judge is too sure."
        yield Part("Calibration", [meaning, table, figures.calibration(calibration)])
    tables = [
        Table(
            [column, "Pairs", "Accuracy", "Longer wins", "Labellers agree"],
            [
                (n, f"{s.accuracy.count:,}", s.accuracy, f"{s.longer_wins:.1%}", shown(s.agreement, ".1%"))
                for n, s in values.items()
            ],
            folded=None if 1 < len(values) <= OPEN_SLICES else f"{column}: {len(values)} value(s)",
        )
        for column, values in own.slices.items()
    ]
    yield Part("Slices", sorted(tables, key=lambda table: bool(table.folded)))
    if own.mistakes:
        mistakes = [(f"{-m.gap:.2f}", m.prompt, m.winner, m.loser) for m in own.mistakes]
        yield Part("The most confident mistakes", [Table(["By", "Prompt", "The votes chose", "It chose"], mistakes, 3)])


def _scores(own: Measurement) -> Iterator[str | Table]:
    bench = own.bench
    if bench.sections:
        rows = [*((name, f"{value:.1%}") for name, value in bench.sections.items()), ("Overall", f"{bench.score:.1%}")]
        yield Table(["RewardBench section", "Score"], rows)
    if bench.missing:
        yield f"This is not the published score: it lacks {', '.join(bench.missing)}."
    if bench.subsets:
        yield Table(["Subset", "Score"], [(n, f"{value:.1%}") for n, value in bench.subsets.items()], folded="Subsets")


def _criteria(reports: Mapping[str, RewardReport | None]) -> Iterator[Part]:
    if reports:
        rows = [(name, own and own.accuracy, own and own.length_balanced) for name, own in reports.items()]
        meaning = "Each criterion's models on its own votes, which is what the gate tests. The rest is of their blend."
        yield Part("Criteria", [meaning, Table(["Criterion", "Accuracy", "With length no clue"], rows)])


def _anchors(versions: Mapping[str, Sequence[float]]) -> Part:
    rows, last = [], list[float]()
    for name, gaps in versions.items():
        flips = fmean((a > 0) != (b > 0) for a, b in zip(last, gaps, strict=True)) if last else None
        rows.append((name, f"{fmean(gap > 0 for gap in gaps):.1%}", f"{fmean(gaps):.2f}", shown(flips, ".1%")))
        last = list(gaps)
    meaning = f"Every version faces the same {len(last):,} held-out pairs from the first votes."
    return Part("Anchor set", [meaning, Table(["Version", "Accuracy", "Mean gap", "Verdicts changed"], rows)])


def _probes(evidence: RewardEvidence) -> Iterator[Part]:
    if probes := evidence.probes:
        rows = [(name, own.rises, f"{own.mean_change:+.2f}") for name, own in probes.items()]
        cases = [(name, own.prompt, own.before, own.after) for name, own in probes.items() if own.rises.value > 0]
        count = next(iter(probes.values())).rises.count
        blocks: list[str | Table] = [
            f"Each of {count} answers is changed without being improved. A sound judge seldom scores it higher.",
            Table(["Change", "The score rises", "Mean change"], rows),
        ]
        blocks += [Table(["Change", "Prompt", "Before", "After"], cases, 3, "Where each rose most")] if cases else []
        yield Part("Probes", blocks)
