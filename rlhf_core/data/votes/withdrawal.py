"""Withdrawing the votes of named annotators and sources. They stay stored, so that they can be brought back."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import PurePath

from rlhf_core.data.records import Comparison, Vote, name_key
from rlhf_core.data.settings import Exclusions
from rlhf_core.data.votes.identity import held_votes
from rlhf_core.errors import InputError
from rlhf_core.runtime.console import say

MOST_NAMES_LISTED = 12


def without_withdrawn(
    comparisons: Sequence[Comparison], exclude: Exclusions, listed: Collection[str] = ()
) -> list[Comparison]:
    """Return the comparisons with only the votes that are not withdrawn.

    `listed` has the addresses of the sources in use. A vote of an excluded source stays if one of those also holds it,
    as a cleaned copy of a bad file does.
    """
    annotators = set(map(name_key, exclude.annotators))
    known = {source for comparison in comparisons for vote in comparison.votes for source in vote.sources}
    excluded = {source for source in known if any(is_named(source, name) for name in exclude.sources)}
    holding_excluded = {str(folder) for source in excluded for folder in PurePath(source).parents}
    in_use = set(listed) - excluded - holding_excluded
    kept_by: Counter[str] = Counter()

    def is_withdrawn(vote: Vote) -> bool:
        if vote.voter and name_key(vote.voter) in annotators:
            return True
        if excluded.isdisjoint(vote.sources):
            return False
        other_sources = in_use.intersection(vote.sources)
        kept_by.update(other_sources)
        return not other_sources

    kept = []
    for comparison in comparisons:
        votes = tuple(vote for vote in comparison.votes if not is_withdrawn(vote))
        if votes:
            kept.append(replace(comparison, votes=votes))
    for source, count in kept_by.items():
        say(f"  {count:,} excluded vote(s) stay, since {source} also holds them. To withdraw them, exclude that too.")
    if comparisons and not kept:
        raise InputError("`preferences.exclude` withdraws every vote. Add other votes, or exclude fewer.")
    return kept


def still_counting(earlier: Sequence[Comparison], current: Sequence[Comparison]) -> list[Comparison]:
    """Return an earlier round's comparisons without the votes that have since been withdrawn, corrected or deleted."""
    counting = {(frozenset(held.verdicts), held.voter) for held in held_votes(current)}
    verdicts = {verdicts for verdicts, _ in counting}
    kept = []
    for comparison in earlier:
        votes = tuple(
            held.vote
            for held in held_votes([comparison])
            if (frozenset(held.verdicts), held.voter) in counting
            or (held.voter is None and frozenset(held.verdicts) in verdicts)  # it may have gained a name
        )
        if votes:
            kept.append(replace(comparison, votes=votes))
    return kept


def unmatched_names(comparisons: Sequence[Comparison], exclude: Exclusions) -> list[str]:
    """Return a warning for each excluded name that no vote has, with the names that there are."""
    votes = [vote for comparison in comparisons for vote in comparison.votes]
    voters = {name_key(vote.voter) for vote in votes if vote.voter}
    sources = {source for vote in votes for source in vote.sources}
    warnings = [_warning("annotator", name, voters) for name in exclude.annotators if name_key(name) not in voters]
    for name in exclude.sources:
        if not any(is_named(source, name) for source in sources):
            warnings.append(_warning("source", name, sources))
    return warnings


def _warning(noun: str, name: str, known: set[str]) -> str:
    listed = ", ".join(sorted(known)[:MOST_NAMES_LISTED]) or "none"
    return f"Warning: no vote has the {noun} '{name}', so excluding it withdraws nothing. There are: {listed}."


def is_named(address: str, name: str) -> bool:
    """Whether `name` is the address, or its end: `votes.csv` and `may/votes.csv` both name `/data/may/votes.csv`."""
    wanted = "/" + name_key(name).removeprefix("./").strip("/")
    forms = (address, address.partition("#")[0])
    return any(f"/{name_key(form)}".endswith(wanted) for form in forms)
