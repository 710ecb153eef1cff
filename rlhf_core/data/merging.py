"""Votes on the same answers to the same prompt belong to one comparison, in whatever order the answers came."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from rlhf_core.data.records import Comparison, Response, Vote


def merge_repeats(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """Every vote is kept."""
    return _merge([comparisons], overlapping=False)


def merge_sets(parts: Iterable[Iterable[Comparison]]) -> list[Comparison]:
    """The union of sets that may overlap, as a file does with its earlier self: a vote found in two counts once.

    A vote is its source's, so two colleagues' files that agree still make two votes.
    """
    return _merge(parts, overlapping=True)


def _merge(parts: Iterable[Iterable[Comparison]], *, overlapping: bool) -> list[Comparison]:
    firsts: dict[Hashable, Comparison] = {}
    votes: dict[Hashable, list[Vote]] = {}  # only for comparisons that came more than once
    for part in parts:
        earlier = len(firsts)
        unmatched: dict[Hashable, Counter[Vote]] = {}
        new: set[Hashable] = set()
        for comparison in part:
            key = _key(comparison)
            if (first := firsts.get(key)) is None:
                firsts[key] = comparison
                if earlier:
                    new.add(key)
                continue
            held = votes.setdefault(key, list(first.votes))
            if key not in unmatched:
                unmatched[key] = Counter(held if overlapping and earlier and key not in new else ())
            for vote in _aligned(comparison, first):
                if unmatched[key][vote] > 0:
                    unmatched[key][vote] -= 1
                else:
                    held.append(vote)
    return [replace(first, votes=tuple(votes[key])) if key in votes else first for key, first in firsts.items()]


def _key(comparison: Comparison) -> Hashable:
    """A benchmark may put one pair in two subsets, and each must keep it."""
    return comparison.prompt, str(comparison.extra.get("subset")), *sorted(comparison.responses, key=_order)


def _order(response: Response) -> tuple[str, str, str]:
    return response.text, response.model or "", repr(response.lead_up) if response.lead_up else ""


def _sorted_places(responses: Sequence[Response]) -> list[int]:
    return sorted(range(len(responses)), key=lambda index: _order(responses[index]))


def _aligned(comparison: Comparison, first: Comparison) -> list[Vote]:
    """The comparison's votes, on the responses in `first`'s order."""
    place = dict(zip(_sorted_places(comparison.responses), _sorted_places(first.responses), strict=True))
    sources = sorted(place, key=place.__getitem__)
    differing = {name: value for name, value in comparison.extra.items() if first.extra.get(name) != value}
    return [
        replace(
            vote,
            ranks=tuple(vote.ranks[index] for index in sources),
            shown=vote.shown and tuple(place[index] for index in vote.shown),
            extra=differing | dict(vote.extra or {}) or None,
        )
        for vote in comparison.votes
    ]
