"""Adding sets of votes to those that are known, so that none is lost and none counts twice.

A vote is its verdicts: which of two answers to a prompt is better, or whether one is good. If it names its voter, it is
the same vote wherever it turns up. If not, it is the same only when it comes from the same source, which
`renaming.py` knows under any name. A file that has changed replaces its earlier votes, as `corrections.py` finds.
"""

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from rlhf_core.data.records import Comparison, Vote
from rlhf_core.data.settings import DroppedRows
from rlhf_core.data.votes.corrections import find_changes
from rlhf_core.data.votes.identity import Held, Opinion, VoteIndex, held_votes, may_be_the_same, merge_repeats
from rlhf_core.data.votes.renaming import ANY_SOURCE, Recogniser, Whereabouts, file_name


@dataclass(frozen=True)
class VoteSet:
    """Some votes to add, and the address of their source. Votes that a round has made or gathered have none."""

    comparisons: Sequence[Comparison]
    address: str | None = None
    content: str = ""  # the identity of the file's bytes. Parts that share it and an address read one file in two ways
    dropped_rows: DroppedRows | None = None  # what the user has said of the rows that it loses


@dataclass(frozen=True)
class Gathered:
    comparisons: list[Comparison]
    changed: bool  # whether any vote, or any vote's origin, is new or gone
    notes: list[str]  # for the user: what was taken for a known source, and what has changed


def gather(earlier: Sequence[Comparison], parts: Sequence[VoteSet], whereabouts: Whereabouts) -> Gathered:
    """Return `earlier` with the parts' new votes, and without those that their files have corrected or deleted.

    A part's repeats count. Of two contents at one address, the later part is the newer file.
    """
    known = _KnownVotes({part.address for part in parts if part.address}, whereabouts)
    known.hold(held_votes(earlier))
    readings: dict[Hashable, list[VoteSet]] = {}
    for number, part in enumerate(parts):
        readings.setdefault((part.address, part.content) if part.address else number, []).append(part)
    for reading in readings.values():
        known.add_reading(reading)
    singles = (replace(held.comparison, votes=(held.vote,)) for held in known.votes if held not in known.removed)
    return Gathered(merge_repeats(singles), known.changed, known.notes)


def without_changed_items(batch: Sequence[Comparison], later: Sequence[Comparison]) -> list[Comparison]:
    """Return a batch of people's votes without the items whose votes differ in a later batch of the same round.

    Each batch has all the votes so far, and people can change theirs while the next one is open.
    """

    def verdicts(comparison: Comparison) -> set[Hashable]:
        return {(vote.voter, vote.ranks) for vote in comparison.votes}

    newer = {(comparison.prompt, comparison.texts): verdicts(comparison) for comparison in later}
    return [one for one in batch if newer.get((one.prompt, one.texts), verdicts(one)) == verdicts(one)]


class _KnownVotes(VoteIndex):
    def __init__(self, listed: set[str], whereabouts: Whereabouts) -> None:
        """`listed` has the addresses of all the parts that will be added."""
        super().__init__()
        self.notes: list[str] = []
        self.changed = False
        # For each vote that is corrected, the source that did so. None for one that is deleted.
        self.removed: dict[Held, str | None] = {}
        self._just_read: dict[str, list[Comparison]] = {}
        self._listed = listed
        self._whereabouts = whereabouts
        self._recogniser = Recogniser(self, listed, whereabouts, self.notes)

    def add_reading(self, parts: Sequence[VoteSet]) -> None:
        """Take in what one source holds now. That is one part, unless a file is read in several ways."""
        votes_by_part = [held_votes(part.comparisons) for part in parts]
        votes = [held for part_votes in votes_by_part for held in part_votes]
        address = parts[0].address
        if address is None:
            self._add(None, votes, {source for held in votes for source in held.vote.sources})
            return
        own_sources = {address, file_name(address)}
        other_names = self._recogniser.other_names(address, votes, own_sources) if self._is_new(address) else set()
        gathered_before = self._replace_earlier_votes(parts[0], votes, other_names - {ANY_SOURCE})
        self._just_read[address] = [comparison for part in parts for comparison in part.comparisons]
        for part_votes in votes_by_part:
            self._add(address, part_votes, own_sources | other_names, gathered_before)

    def _is_new(self, address: str) -> bool:
        return address not in self._just_read and self._whereabouts.last_reading(address) is None

    def _replace_earlier_votes(self, part: VoteSet, votes: Sequence[Held], former_names: set[str]) -> set[Held]:
        """Remove the votes that a source has corrected or deleted. Returns those of `votes` that it held before."""
        address = part.address or ""
        reading = self._just_read.get(address) or self._whereabouts.last_reading(address)
        names = {address, *former_names}
        if reading is None:
            before = [held for held in self.votes if held not in self.removed and names & set(held.vote.sources)]
        else:
            before = held_votes(reading)
        if not before:
            return set()
        # Under a new name, it may be only an excerpt of the file that it is taken for.
        changes = find_changes(before, votes, address, "keep" if former_names else part.dropped_rows)
        names.add(file_name(address))
        corrected = sum(self._retract(held, address, names, is_corrected=True) for held in changes.corrected)
        deleted = sum(self._retract(held, address, names, is_corrected=False) for held in changes.deleted)
        if corrected or deleted:
            self.notes.append(f"{address} has changed: {corrected:,} vote(s) are corrected, and {deleted:,} deleted.")
        if changes.kept and not former_names:
            self.notes.append(f"{address}: {changes.kept:,} vote(s) that it has lost stay, as `dropped_rows` asks.")
        if staying := len(changes.deleted) - deleted:
            self.notes.append(f"{address}: {staying:,} vote(s) that it has lost stay, as another source has them too.")
        return changes.unchanged

    def _retract(self, old: Held, address: str, names: set[str], *, is_corrected: bool) -> bool:
        """Remove the known vote that a source no longer has, and return whether it is gone.

        A deleted vote stays if a round collected it, or if another source in use still holds it.
        """
        copies = [
            known
            for known, _ in self.by_subject.get(old.verdicts[0].subject, ())
            if known not in self.removed and names & set(known.vote.sources) and may_be_the_same(old, known)
            if set(known.verdicts) == set(old.verdicts)
        ]
        known = max(copies, key=lambda known: known.voter == old.voter, default=None)
        if known is None:
            return False
        self.changed = True
        others = tuple(origin for origin in known.vote.origins if not PurePath(origin).is_relative_to(address))
        if not is_corrected and (known.vote.source is None or self._listed.intersection(others)):
            known.vote = replace(known.vote, origins=others)
            return False
        self.removed[known] = address if is_corrected else None
        return True

    def _add(
        self, address: str | None, votes: Sequence[Held], same_sources: set[str], gathered_before: Container[Held] = ()
    ) -> None:
        """Hold the new votes, and note their address on those that were known.

        One that was `gathered_before` and is not known has been corrected in another source, and stays out.
        """
        used: set[tuple[Held, Hashable]] = set()  # a known verdict can stand for only one of the part's
        repeats = set()
        # Named votes choose first, since one without a name would fit anybody's.
        for held in sorted(votes, key=lambda held: (held.voter is None, held not in gathered_before)):
            matches = [self._match(held, verdict, address, same_sources, used) for verdict in held.verdicts]
            found = [match for match in matches if match]
            if held in gathered_before and held.voter:
                found = [match for match in found if match.voter]  # it has already given its name to its own vote
            if found and len(found) == len(matches):
                used.update(zip(found, (verdict.subject for verdict in held.verdicts), strict=True))
                for match in found:
                    self._note_origin(match, held, address)
                repeats.add(held)
            elif held in gathered_before:
                repeats.add(held)
            elif address:
                held.vote = replace(held.vote, origins=_origins(address, held.vote))
        new = [held for held in votes if held not in repeats]
        self.hold(new)
        self.changed |= bool(new)

    def _match(
        self,
        held: Held,
        verdict: Opinion,
        address: str | None,
        same_sources: set[str],
        used: set[tuple[Held, Hashable]],
    ) -> Held | None:
        """The known vote that this verdict repeats, if any does. The same voter's, then the same source's, is best."""
        fits = {}
        for other, outcome in self.by_subject.get(verdict.subject, ()):
            if outcome != verdict.outcome or (other, verdict.subject) in used or not may_be_the_same(held, other):
                continue
            if other in self.removed and self.removed[other] in (None, address):
                continue  # a vote that is corrected still stands for its copies in other sources
            has_same_source = not same_sources.isdisjoint(other.vote.sources)
            has_same_voter = held.voter == other.voter and held.vote.criterion == other.vote.criterion
            if has_same_source or (has_same_voter and held.voter) or ANY_SOURCE in same_sources:
                fits[other] = (has_same_voter, has_same_source)
        return max(fits, key=fits.__getitem__, default=None)

    def _note_origin(self, known: Held, repeat: Held, address: str | None) -> None:
        """Record that a known vote is also in the source at `address`, which may have added its voter's name."""
        vote = known.vote
        if address:
            vote = replace(vote, origins=tuple(dict.fromkeys([*vote.origins, *_origins(address, repeat.vote)])))
        if repeat.voter and not known.voter:
            vote = replace(vote, voter=repeat.vote.voter)
            known.voter = repeat.voter
        self.changed |= vote != known.vote
        known.vote = vote


def _origins(address: str, vote: Vote) -> tuple[str, ...]:
    """The address of a vote's source and, if that is a folder, of the file in it."""
    _, _, within_folder = (vote.source or "").partition("/")
    return (address, f"{address.partition('#')[0]}/{within_folder}") if within_folder else (address,)
