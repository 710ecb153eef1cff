"""Merges comparisons of the same answers to the same prompt into one, in whatever order the answers came."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from rlhf_core.data.records import Comparison, Response, Vote


def merge_repeats(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """Return one comparison for each prompt and set of answers, holding every vote that was cast on them."""
    first_seen: dict[Hashable, Comparison] = {}
    later_votes: dict[Hashable, list[Vote]] = {}
    for comparison in comparisons:
        key = _identity(comparison)
        if key in first_seen:
            later_votes.setdefault(key, []).extend(_aligned_votes(comparison, first_seen[key]))
        else:
            first_seen[key] = comparison
    return _with_later_votes(first_seen, later_votes)


def _with_later_votes(
    first_seen: dict[Hashable, Comparison], later_votes: dict[Hashable, list[Vote]]
) -> list[Comparison]:
    """Return the comparisons in the order in which they first came, each with the votes of its repeats added."""
    for key, votes in later_votes.items():
        first = first_seen[key]
        first_seen[key] = replace(first, votes=(*first.votes, *votes))
    return list(first_seen.values())


def _identity(comparison: Comparison) -> Hashable:
    """Return a key that is equal for comparisons that are to be merged."""
    subset = str(comparison.extra.get("subset"))  # a benchmark may put one pair in two subsets, and each must keep it
    return comparison.prompt, subset, *sorted(comparison.responses, key=_sort_key)


def _sort_key(response: Response) -> tuple[str, str, str]:
    lead_up = repr(response.lead_up) if response.lead_up else ""
    return response.text, response.model or "", lead_up


def _sorted_indices(responses: Sequence[Response]) -> list[int]:
    return sorted(range(len(responses)), key=lambda index: _sort_key(responses[index]))


def _aligned_votes(repeat: Comparison, first: Comparison) -> list[Vote]:
    """Return a repeat's votes, renumbered for the order in which `first` lists the same responses.

    Each vote also takes along those of the repeat's extra columns that differ from `first`'s.
    """
    new_index = dict(zip(_sorted_indices(repeat.responses), _sorted_indices(first.responses), strict=True))
    old_indices = sorted(new_index, key=lambda old_index: new_index[old_index])
    differing_columns = {name: value for name, value in repeat.extra.items() if first.extra.get(name) != value}
    votes = []
    for vote in repeat.votes:
        ranks = tuple(vote.ranks[old_index] for old_index in old_indices)
        shown = None if vote.shown is None else tuple(new_index[old_index] for old_index in vote.shown)
        extra = differing_columns | dict(vote.extra or {})
        votes.append(replace(vote, ranks=ranks, shown=shown, extra=extra or None))
    return votes
