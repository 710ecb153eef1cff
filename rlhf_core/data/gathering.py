"""Adding sets of votes to those that are known, so that none is lost and none counts twice.

A vote is its verdicts: which of two answers to a prompt is better, or whether one is good. If it names its voter, it is
the same vote wherever it turns up. If not, it is the same only when it comes from the same source, and so the work here
is to tell whether a file is a new source, or a known one under another name.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple

from rlhf_core.data.merging import merge_repeats
from rlhf_core.data.records import Comparison, Vote, name_key

LEAST_AGREEMENT = 0.95  # two people agree far less often than this, and an edited file with its earlier self more
FEWEST_VOTES_TO_WARN = 20
LEAST_SHARE_OF_A_GROWN_FILE = 0.8  # a file that has grown by more shows by its disagreements that it is no export
ANY_SOURCE = "*"  # stands for all known votes together, which is what an export holds


@dataclass(frozen=True)
class Part:
    """Some votes to add, and the address of their source. Votes that a round has made or gathered have none."""

    comparisons: Sequence[Comparison]
    address: str | None = None


@dataclass(frozen=True)
class Whereabouts:
    """What has become of the sources of the known votes."""

    gone: frozenset[str] = frozenset()  # the addresses at which there is no file any more
    exported: bool = False  # whether votes have been exported, and so may come back in a file


@dataclass(frozen=True)
class Gathered:
    comparisons: list[Comparison]
    changed: bool  # whether any vote, or any vote's origin, is new
    notes: list[str]  # what was taken for a known source, for the user


class _Verdict(NamedTuple):
    subject: Hashable  # a prompt with one answer, or with two in a fixed order
    outcome: float


@dataclass(eq=False)
class _Held:
    """One vote, with the comparison that it is on. Gathering may give it further origins."""

    comparison: Comparison
    vote: Vote
    voter: str | None  # its `name_key`
    verdicts: list[_Verdict]

    @property
    def sources(self) -> tuple[str, ...]:
        return (*self.vote.sources, ANY_SOURCE)


def gather(earlier: Sequence[Comparison], parts: Sequence[Part], whereabouts: Whereabouts) -> Gathered:
    """Return all of `earlier`, with each vote of the parts that is not yet among them. A part's repeats count."""
    known = _KnownVotes({part.address for part in parts if part.address}, whereabouts)
    known.hold(_held_votes(earlier))
    for part in parts:
        known.add(part)
    singles = (replace(held.comparison, votes=(held.vote,)) for held in known.votes)
    return Gathered(merge_repeats(singles), known.changed, known.notes)


class _KnownVotes:
    def __init__(self, listed: set[str], whereabouts: Whereabouts) -> None:
        """`listed` has the addresses of all the parts that will be added."""
        self.votes: list[_Held] = []
        self.notes: list[str] = []
        self.changed = False
        self._listed = listed
        self._listed_names = {file_name(address) for address in listed}
        self._whereabouts = whereabouts
        self._by_subject: defaultdict[Hashable, list[tuple[_Held, float]]] = defaultdict(list)

    def hold(self, votes: Iterable[_Held]) -> None:
        for held in votes:
            self.votes.append(held)
            for verdict in held.verdicts:
                self._by_subject[verdict.subject].append((held, verdict.outcome))

    def add(self, part: Part) -> None:
        """Hold the part's new votes, and note its address on those that were known."""
        votes = _held_votes(part.comparisons)
        if part.address:
            same_sources = {part.address, file_name(part.address)}
        else:
            same_sources = {source for held in votes for source in held.vote.sources}
        same_sources |= self._other_names(part, votes, same_sources)

        used: set[tuple[_Held, Hashable]] = set()  # a known verdict can stand for only one of the part's
        repeats = set()
        # Named votes choose first, since one without a name would fit anybody's.
        for held in sorted(votes, key=lambda held: held.voter is None):
            matches = [self._match(held, verdict, same_sources, used) for verdict in held.verdicts]
            found = [match for match in matches if match]
            if found and len(found) == len(matches):
                used.update(zip(found, (verdict.subject for verdict in held.verdicts), strict=True))
                for match in found:
                    self._note_origin(match, held, part.address)
                repeats.add(held)
            elif part.address:
                held.vote = replace(held.vote, origins=_origins(part.address, held.vote))
        new = [held for held in votes if held not in repeats]
        self.hold(new)
        self.changed |= bool(new)

    def _match(
        self, held: _Held, verdict: _Verdict, same_sources: set[str], used: set[tuple[_Held, Hashable]]
    ) -> _Held | None:
        """The known vote that this verdict repeats, if any does. The same voter's, then the same source's, is best."""
        fits = {}
        for other, outcome in self._by_subject.get(verdict.subject, ()):
            if outcome != verdict.outcome or (other, verdict.subject) in used or not _may_be_the_same(held, other):
                continue
            has_same_source = not same_sources.isdisjoint(other.vote.sources)
            has_same_voter = held.voter == other.voter and held.vote.criterion == other.vote.criterion
            if has_same_source or (has_same_voter and held.voter) or ANY_SOURCE in same_sources:
                fits[other] = (has_same_voter, has_same_source)
        return max(fits, key=fits.__getitem__, default=None)

    def _note_origin(self, known: _Held, repeat: _Held, address: str | None) -> None:
        """Record that a known vote is also in the source at `address`, which may have added its voter's name."""
        vote = known.vote
        if address:
            vote = replace(vote, origins=tuple(dict.fromkeys([*vote.origins, *_origins(address, repeat.vote)])))
        if repeat.voter and not known.voter:
            vote = replace(vote, voter=repeat.vote.voter)
            known.voter = repeat.voter
        self.changed |= vote != known.vote
        known.vote = vote

    def _other_names(self, part: Part, votes: Sequence[_Held], own_sources: set[str]) -> set[str]:
        """The known sources of which the part is a renamed, edited or exported form."""
        if not part.address:
            return set()
        overlaps = self._overlaps(votes, own_sources)
        same = set()
        for source, overlap in overlaps.items():
            if self._is_gone(source) or (source == ANY_SOURCE and self._whereabouts.exported):
                is_same = overlap.is_mostly_the_same
            else:
                # A file that is still there may be a colleague's, unless this one has taken its place in the recipe.
                is_same = source != ANY_SOURCE and not self._is_listed(source) and overlap.one_holds_the_other
            if is_same:
                same.add(source)
        # A renamed file that has grown a little fits an export too, but its new votes are nobody else's.
        if any(overlaps[source].makes_up_most_of(len(votes)) for source in same - {ANY_SOURCE}):
            same.discard(ANY_SOURCE)

        if same:
            source = ANY_SOURCE if ANY_SOURCE in same else max(sorted(same), key=lambda one: overlaps[one].agreeing)
            what = "an export" if source == ANY_SOURCE else f"a new form of {source}"
            known = overlaps[source].agreeing
            self.notes.append(f"{part.address} is taken for {what}: {known:,} of its votes are known.")
        for source, overlap in overlaps.items():
            looks_copied = overlap.one_holds_the_other and overlap.agreeing >= FEWEST_VOTES_TO_WARN
            if looks_copied and not same and source != ANY_SOURCE:
                self.notes.append(
                    f"Warning: {part.address} repeats {overlap.agreeing:,} votes of {source}, and both count. If it is "
                    "a copy, list one of them under `preferences.exclude.sources`."
                )
        return same

    def _is_listed(self, source: str) -> bool:
        """Whether it is a part's source, or a file in one."""
        return not self._listed.isdisjoint({source, *map(str, PurePath(source).parents)})

    def _is_gone(self, source: str) -> bool:
        is_only_a_name = source == file_name(source) != ANY_SOURCE
        return source not in self._listed_names if is_only_a_name else source in self._whereabouts.gone

    def _overlaps(self, votes: Sequence[_Held], own_sources: set[str]) -> dict[str, "_Overlap"]:
        """How the votes overlap with each known source. Empty if their own source has held any of them before."""
        shared: Counter[str] = Counter()
        agreeing: Counter[str] = Counter()
        equal_votes: Counter[Hashable] = Counter()
        for held in votes:
            verdicts = held.verdicts[:1]  # one is enough to tell, and a ranking then counts as much as a pair
            others = [
                (other, outcome == verdict.outcome)
                for verdict in verdicts
                for other, outcome in self._by_subject.get(verdict.subject, ())
                if _may_be_the_same(held, other)
            ]
            if any(agrees and not own_sources.isdisjoint(other.vote.sources) for other, agrees in others):
                return {}
            shared.update({source for other, _ in others for source in other.sources})
            # Two equal votes of the part cannot both be one vote of the source.
            equal_votes[tuple(verdicts)] += 1
            copies = Counter(source for other, agrees in others if agrees for source in other.sources)
            agreeing.update(source for source, count in copies.items() if count >= equal_votes[tuple(verdicts)])
        sizes = Counter(source for held in self.votes for source in held.sources) if agreeing else {}
        return {
            source: _Overlap(min(len(votes), sizes[source]), shared[source], agreeing[source]) for source in agreeing
        }


@dataclass(frozen=True)
class _Overlap:
    """How far the votes of two sources are the same."""

    smaller: int  # the number of votes in the smaller of the two
    shared: int  # votes on answers that both have judged
    agreeing: int  # those of them with the same verdict

    @property
    def is_mostly_the_same(self) -> bool:
        return self.agreeing >= max(self.smaller / 2, LEAST_AGREEMENT * self.shared)

    @property
    def one_holds_the_other(self) -> bool:
        return self.agreeing >= self.smaller

    def makes_up_most_of(self, votes: int) -> bool:
        return self.agreeing >= self.smaller >= LEAST_SHARE_OF_A_GROWN_FILE * votes


def _origins(address: str, vote: Vote) -> tuple[str, ...]:
    """The address of a vote's source and, if that is a folder, of the file in it."""
    _, _, within_folder = (vote.source or "").partition("/")
    return (address, f"{address.partition('#')[0]}/{within_folder}") if within_folder else (address,)


def file_name(address: str) -> str:
    """The last part of a source's address, without the sheet or split that may follow a `#`."""
    return PurePath(address.partition("#")[0]).name


def _may_be_the_same(one: _Held, other: _Held) -> bool:
    """Whether nothing says that two votes differ in voter or criterion. An export may leave both out."""
    voters_fit = one.voter == other.voter or None in (one.voter, other.voter)
    criteria = (one.vote.criterion, other.vote.criterion)
    return voters_fit and (criteria[0] == criteria[1] or criteria[0] is None)


def _held_votes(comparisons: Iterable[Comparison]) -> list[_Held]:
    held = []
    for comparison in comparisons:
        # Which model wrote an answer is no part of what was judged.
        answers = [(response.text, repr(response.lead_up)) for response in comparison.responses]
        for vote in comparison.votes:
            verdicts = []
            if vote.good is not None:
                verdicts.append(_Verdict((comparison.prompt, answers[0]), float(vote.good)))
            for i, j, point in vote.points():
                first, second = sorted((answers[i], answers[j]))
                outcome = point if first == answers[i] else 1 - point
                verdicts.append(_Verdict((comparison.prompt, first, second), outcome))
            # A ranking may hold one answer twice, and then has some verdicts twice.
            distinct = list({verdict.subject: verdict for verdict in verdicts}.values())
            held.append(_Held(comparison, vote, name_key(vote.voter) if vote.voter else None, distinct))
    return held
