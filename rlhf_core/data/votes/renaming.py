"""Telling whether a file is a new source of votes, or a known one under another name: moved, copied or exported."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from rlhf_core.data.records import Comparison
from rlhf_core.data.votes.identity import Held, VoteIndex, may_be_the_same

LEAST_AGREEMENT = 0.95  # two people agree far less often than this, and an edited file with its earlier self more
FEWEST_VOTES_TO_WARN = 20
LEAST_SHARE_OF_A_GROWN_FILE = 0.8  # a file that has grown by more shows by its disagreements that it is no export
ANY_SOURCE = "*"  # stands for all known votes together, which is what an export holds


@dataclass(frozen=True)
class Whereabouts:
    """What has become of the sources of the known votes."""

    gone: frozenset[str] = frozenset()  # the addresses at which there is no file any more
    exported: bool = False  # whether votes have been exported, and so may come back in a file
    # What the source at an address held when it was last gathered, if that is known.
    last_reading: Callable[[str], Sequence[Comparison] | None] = lambda address: None


class Recogniser:
    """Knows a source again by the votes that it shares with the `known` ones."""

    def __init__(self, known: VoteIndex, listed: set[str], whereabouts: Whereabouts, notes: list[str]) -> None:
        """`listed` has the addresses of all the sources in use. What is assumed is added to `notes`."""
        self.notes = notes
        self._known = known
        self._listed = listed
        self._listed_names = {file_name(address) for address in listed}
        self._whereabouts = whereabouts

    def other_names(self, address: str, votes: Sequence[Held], own_sources: set[str]) -> set[str]:
        """The known sources of which the one at `address` is a renamed, edited or exported form."""
        overlaps = self._overlaps(votes, own_sources)
        same = set()
        for source, overlap in overlaps.items():
            if source == ANY_SOURCE:
                is_same = self._whereabouts.exported and self._is_an_export(votes, overlaps)
            elif self._is_gone(source):
                is_same = overlap.is_mostly_the_same
            else:
                # A file that is still there may be a colleague's, unless this one has taken its place in the recipe.
                is_same = not self._is_listed(source) and overlap.one_holds_the_other
            if is_same:
                same.add(source)
        # A renamed file that has grown a little fits an export too, but its new votes are nobody else's.
        if any(overlaps[source].makes_up_most_of(len(votes)) for source in same - {ANY_SOURCE}):
            same.discard(ANY_SOURCE)
        # An export with nothing new corrects no file, even if it holds somebody else's verdict in place of the file's.
        if ANY_SOURCE in same and overlaps[ANY_SOURCE].agreeing == len(votes):
            same = {ANY_SOURCE}

        if same:
            source = ANY_SOURCE if ANY_SOURCE in same else max(sorted(same), key=lambda one: overlaps[one].agreeing)
            what = "an export" if source == ANY_SOURCE else f"a new form of {source}"
            known = overlaps[source].agreeing
            self.notes.append(f"{address} is taken for {what}: {known:,} of its votes are known.")
        for source, overlap in overlaps.items():
            looks_copied = overlap.one_holds_the_other and overlap.agreeing >= FEWEST_VOTES_TO_WARN
            if looks_copied and not same and source != ANY_SOURCE:
                self.notes.append(
                    f"Warning: {address} repeats {overlap.agreeing:,} votes of {source}, and both count. If it is "
                    "a copy, list one of them under `preferences.exclude.sources`."
                )
        return same

    def _is_an_export(self, votes: Sequence[Held], overlaps: dict[str, "_Overlap"]) -> bool:
        """Whether the votes are known ones, and not those of one more voter, who mostly agrees with somebody.

        Where several have judged a pair, an export has several votes, or one source's, or the majority's as `chosen`.
        """
        everyone = overlaps[ANY_SOURCE]
        if not everyone.is_mostly_the_same:
            return False
        if len({held.verdicts[0].subject for held in votes}) < len(votes):
            return True
        like_an_export = 0
        for held in votes:
            agrees = [agrees for _, agrees in self._rivals(held)]
            is_majority = held.vote.shown is None and 2 * sum(agrees) >= len(agrees) > 0
            like_an_export += agrees == [True] or is_majority
        like_one_source = max((overlaps[source].agreeing for source in overlaps if source != ANY_SOURCE), default=0)
        return max(like_an_export, like_one_source) >= LEAST_AGREEMENT * everyone.shared

    def _rivals(self, held: Held) -> list[tuple[Held, bool]]:
        """The known votes that may be this one, each with whether it has the same verdict."""
        verdict = held.verdicts[0]  # one is enough to tell, and a ranking then counts as much as a pair
        known = self._known.by_subject.get(verdict.subject, ())
        return [(other, outcome == verdict.outcome) for other, outcome in known if may_be_the_same(held, other)]

    def _is_listed(self, source: str) -> bool:
        """Whether it is a part's source, or a file in one."""
        return not self._listed.isdisjoint({source, *map(str, PurePath(source).parents)})

    def _is_gone(self, source: str) -> bool:
        is_only_a_name = source == file_name(source) != ANY_SOURCE
        return source not in self._listed_names if is_only_a_name else source in self._whereabouts.gone

    def _overlaps(self, votes: Sequence[Held], own_sources: set[str]) -> dict[str, "_Overlap"]:
        """How the votes overlap with each known source. Empty if their own source has held any of them before."""
        shared: Counter[str] = Counter()
        matched: set[tuple[str, Held, Hashable]] = set()  # a source's verdict can stand for only one of the part's
        # Named votes choose first, since one without a name would fit anybody's.
        for held in sorted(votes, key=lambda held: held.voter is None):
            others = self._rivals(held)
            equals = [other for other, agrees in others if agrees]
            if any(not own_sources.isdisjoint(other.vote.sources) for other in equals):
                return {}
            shared.update({source for other, _ in others for source in _sources(other)})
            subject = held.verdicts[0].subject
            matches: dict[str, Held] = {}
            for other in sorted(equals, key=lambda other: other.voter != held.voter):
                for source in _sources(other):
                    if (source, other, subject) not in matched:
                        matches.setdefault(source, other)
            matched.update((source, other, subject) for source, other in matches.items())
        agreeing = Counter(source for source, _, _ in matched)
        return {
            source: _Overlap(min(len(votes), self._size(source)), shared[source], agreeing[source])
            for source in sorted(agreeing)
        }

    def _size(self, source: str) -> int:
        """How many votes a source has had. After corrections, few of the known ones may still bear a former name."""
        still_known = sum(source in _sources(held) for held in self._known.votes)
        is_former = source != ANY_SOURCE and not self._is_listed(source)
        reading = self._whereabouts.last_reading(source) if is_former else None
        return max(still_known, sum(len(comparison.votes) for comparison in reading or ()))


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


def _sources(held: Held) -> tuple[str, ...]:
    return (*held.vote.sources, ANY_SOURCE)


def file_name(address: str) -> str:
    """The last part of a source's address, without the sheet or split that may follow a `#`."""
    return PurePath(address.partition("#")[0]).name
