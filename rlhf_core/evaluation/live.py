"""How each version does on live traffic, and whether a candidate is rated better or worse than the champion.

Whole sessions go to one version or the other. Each rated session is paired with the nearest earlier one of the other
version, and the pairs that differ are the wins and losses of a sequential test.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from scipy.stats import binomtest, fisher_exact

from rlhf_core.data.logs.records import Trace
from rlhf_core.data.logs.verdicts import LoggedVerdict
from rlhf_core.evaluation.statistics.sequential import ENOUGH_EVIDENCE, direction, evidence

# What `rlhf serve` tags its traces with. Only those of a split of the traffic have the last three.
LENGTH_TAG = "rlhf.characters"
CHAMPION_TAG = "rlhf.champion"
CANDIDATE_TAG = "rlhf.candidate"
SHARE_TAG = "rlhf.share"
UNNAMED = "unnamed"
ODD = 0.001  # a split of the traffic that is less likely than this is remarked on


@dataclass(frozen=True)
class VersionFigures:
    """One version's traffic."""

    version: str
    sessions: int
    replies: int
    errors: int
    ratings: int
    good: float | None  # the share of its ratings
    characters: float | None  # in a reply, on average


@dataclass(frozen=True)
class LiveTest:
    """A candidate against the champion, on the traffic that they shared."""

    champion: VersionFigures
    candidate: VersionFigures
    wins: int  # pairs of sessions, from the candidate's side
    losses: int
    ties: int
    evidence: float  # now, for whichever is ahead
    verdict: Literal["better", "worse", "undecided"]
    warnings: list[str]

    def __str__(self) -> str:
        finding = (
            "is not yet shown to differ from" if self.verdict == "undecided" else f"is clearly {self.verdict} than"
        )
        return " ".join(
            [
                f"Live, {self.candidate.version} {finding} {self.champion.version}:",
                f"{self.wins:,} pairs of sessions won, {self.losses:,} lost and {self.ties:,} tied.",
                f"The evidence is {self.evidence:.3g}, and reaching {ENOUGH_EVIDENCE} decides.",
                *self.warnings,
            ]
        )


@dataclass(frozen=True)
class SharedTraffic:
    """Traffic that two versions shared."""

    champion: str
    candidate: str
    share: float | None  # of the sessions, that the candidate was to get
    traces: Sequence[Trace]


def without_text(trace: Trace) -> Trace:
    """Return a trace with no more than these figures need."""
    length = {} if trace.reply is None else {LENGTH_TAG: len(trace.reply)}
    attributes = {**length, **trace.attributes}
    return replace(trace, prompt=None, reply=None, model=trace.model or UNNAMED, attributes=attributes)


def figures_by_version(traces: Sequence[Trace], verdicts: Sequence[LoggedVerdict]) -> list[VersionFigures]:
    """Return the figures of each version, in the order in which they first answered."""
    versions = dict.fromkeys(str(trace.model) for trace in sorted(traces, key=lambda trace: trace.time))
    return [_figures(version, traces, verdicts) for version in versions]


def _figures(version: str, traces: Sequence[Trace], verdicts: Sequence[LoggedVerdict]) -> VersionFigures:
    own = [trace for trace in traces if trace.model == version]
    ratings = [one.good for one in verdicts if one.trace.model == version and one.good is not None]
    lengths = [float(trace.attributes[LENGTH_TAG]) for trace in own if LENGTH_TAG in trace.attributes]
    return VersionFigures(
        version=version,
        sessions=len(set(map(_session_of, own))),
        replies=len(own),
        errors=sum(trace.failed for trace in own),
        ratings=len(ratings),
        good=fmean(ratings) if ratings else None,
        characters=fmean(lengths) if lengths else None,
    )


def _session_of(trace: Trace) -> str:
    return trace.session or trace.user or trace.id


def splits_in(traces: Sequence[Trace], champion: str | None, share: float | None) -> list[SharedTraffic]:
    """Return the splits of the traffic that `rlhf serve` made or, in another server's log, those that seem to be one.

    There, each version is set against the `champion`, or else the busiest version, for as long as both were answering.
    """
    if any(CHAMPION_TAG in trace.attributes for trace in traces):
        tagged: defaultdict[tuple[str, str], list[Trace]] = defaultdict(list)
        for trace in traces:
            if CANDIDATE_TAG in trace.attributes:
                tagged[trace.attributes[CHAMPION_TAG], trace.attributes[CANDIDATE_TAG]].append(trace)
        return [SharedTraffic(*versions, _mean_share(shared), shared) for versions, shared in tagged.items()]

    times: defaultdict[str, list[float]] = defaultdict(list)
    for trace in traces:
        if trace.model != UNNAMED:
            times[str(trace.model)].append(trace.time)
    if champion is None or champion not in times:
        champion = max(times, key=lambda version: len(times[version]), default="")
    splits = []
    for candidate in [version for version in times if version != champion]:
        start = max(min(times[champion]), min(times[candidate]))
        end = min(max(times[champion]), max(times[candidate]))
        shared = [trace for trace in traces if trace.model in (champion, candidate) and start <= trace.time <= end]
        if shared:
            splits.append(SharedTraffic(champion, candidate, share, shared))
    return splits


def _mean_share(traces: Sequence[Trace]) -> float:
    """The share may have been changed between two starts of the server."""
    return fmean({_session_of(trace): float(trace.attributes[SHARE_TAG]) for trace in traces}.values())


def live_test(split: SharedTraffic, verdicts: Sequence[LoggedVerdict]) -> LiveTest:
    """Test the candidate of a split. `verdicts` may also be on other traffic."""
    versions_of: defaultdict[str, set[str | None]] = defaultdict(set)
    for trace in split.traces:
        versions_of[_session_of(trace)].add(trace.model)
    traces = [trace for trace in split.traces if len(versions_of[_session_of(trace)]) == 1]
    ids = {trace.id for trace in traces}
    ratings = [one for one in verdicts if one.trace.id in ids and one.good is not None]

    leads = list(_leads(split.candidate, ratings))
    outcomes = [lead > 0 for lead in leads if lead]
    wins, losses = sum(outcomes), len(outcomes) - sum(outcomes)
    champion, candidate = (_figures(version, traces, ratings) for version in (split.champion, split.candidate))
    warnings = [*_failures(split), *_warnings(champion, candidate, split.share, ratings)]
    if mixed := sum(len(versions) > 1 for versions in versions_of.values()):
        warnings.append(f"{mixed:,} session(s) met both versions, and are left out.")
    return LiveTest(
        champion=champion,
        candidate=candidate,
        wins=wins,
        losses=losses,
        ties=len(leads) - len(outcomes),
        evidence=float(evidence(max(wins, losses), min(wins, losses))),
        verdict=("undecided", "better", "worse")[direction(outcomes)],
        warnings=warnings,
    )


def _leads(candidate: str, ratings: Sequence[LoggedVerdict]) -> Iterator[float]:
    """Yield, for each pair of sessions, how far the candidate's share of good ratings is above the champion's.

    Failed requests do not count. One outage fails many at once, which would outweigh the few replies that are rated.
    """
    sessions: defaultdict[tuple[str, bool], list[bool]] = defaultdict(list)
    for rating in sorted(ratings, key=lambda one: one.feedback.time or one.trace.time):
        sessions[_session_of(rating.trace), rating.trace.model == candidate].append(bool(rating.good))
    unpaired: dict[bool, list[float]] = {True: [], False: []}
    for (_, is_candidates), goods in sessions.items():
        if unpaired[not is_candidates]:
            lead = fmean(goods) - unpaired[not is_candidates].pop()
            yield lead if is_candidates else -lead
        else:
            unpaired[is_candidates].append(fmean(goods))


def _failures(split: SharedTraffic) -> Iterator[str]:
    """Yield a warning if the candidate fails far more often, also in sessions that the champion then answered."""
    counts = Counter((trace.model == split.candidate, trace.failed) for trace in split.traces)
    table = [[counts[is_candidates, True], counts[is_candidates, False]] for is_candidates in (True, False)]
    if fisher_exact(table, alternative="greater").pvalue < ODD:
        shares = [f"{failed:,} of {failed + answered:,}" for failed, answered in table]
        yield f"{shares[0]} of the candidate's requests failed, but {shares[1]} of the champion's."


def _warnings(
    champion: VersionFigures, candidate: VersionFigures, share: float | None, ratings: Sequence[LoggedVerdict]
) -> Iterator[str]:
    """Yield what would make the test unfair."""
    total = champion.sessions + candidate.sessions
    if not total:
        return
    if share is not None and binomtest(candidate.sessions, total, share).pvalue < ODD:
        yield f"The candidate got {candidate.sessions / total:.1%} of the sessions, and was to get {share:.1%}."
    rated = Counter({_session_of(one.trace): one.trace.model for one in ratings}.values())
    table = [[rated[one.version], one.sessions - rated[one.version]] for one in (candidate, champion)]
    if fisher_exact(table).pvalue < ODD:
        shares = [f"{rated[one.version] / one.sessions:.1%}" for one in (candidate, champion)]
        yield f"{shares[0]} of the candidate's sessions are rated, but {shares[1]} of the champion's."
