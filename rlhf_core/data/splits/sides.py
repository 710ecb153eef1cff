"""Puts each prompt on one side of a split: training, or one of the sets that measure. A side never changes.

Prompts are placed a family at a time, a family being prompts so alike that seeing one gives away the others.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from typing import Literal, TypeVar

from rlhf_core.data.records import Comparison, Prompt, PromptRow, as_json
from rlhf_core.data.settings import SplitSettings
from rlhf_core.data.splits.families import find_families
from rlhf_core.runtime.hashing import derive_seed, digest

T = TypeVar("T")
# `aside` is for a new prompt that is like prompts on two different sides, and so can be used on neither.
Side = Literal["train", "heldout", "validation", "test", "aside"]
# The sides whose votes measure a reward. The test side is kept from every choice but the promotion.
MEASURED: tuple[Side, ...] = ("heldout", "validation")
# Past these sizes a measurement gains little, and the prompts are better spent on training.
LARGEST: dict[Side, int] = {"heldout": 5_000, "validation": 2_000, "test": 20_000}


@dataclass(frozen=True, kw_only=True)
class SplitPrompt(PromptRow):
    """A prompt with its side and the name of its family."""

    side: Side
    family: str
    in_pool: bool  # whether policies answer it; the others are known only from preferences or from earlier rounds


class Split:
    """Prompts in the order in which they were given a side. New ones are only ever appended.

    Rows that share a prompt and differ in another column each have a place, on the same side.
    """

    def __init__(self, prompts: Sequence[SplitPrompt] = ()) -> None:
        self.prompts = list(prompts)
        self._by_prompt = {row.prompt: row for row in prompts}
        self._seen_as: Mapping[Prompt, Prompt | None] = {}
        self._whole: dict[Prompt, Prompt] = {}

    def __getitem__(self, prompt: Prompt) -> SplitPrompt:
        return self._by_prompt[prompt]

    def __contains__(self, prompt: Prompt) -> bool:
        return prompt in self._by_prompt

    def pool(self, side: Side) -> list[SplitPrompt]:
        """Return the prompts on one side that policies answer, as they read them."""
        rows = []
        for row in self.prompts:
            if row.side == side and row.in_pool:
                seen = self._seen_as.get(row.prompt, row.prompt)
                if seen is not None:
                    rows.append(row if seen is row.prompt else replace(row, prompt=seen))
        return rows

    def as_seen(self, changes: Mapping[Prompt, Prompt | None]) -> "Split":
        """Return the same split, in whose pool each of these prompts is shortened or, for None, left out."""
        split = Split(self.prompts)
        split._seen_as = changes
        split._whole = {seen: whole for whole, seen in changes.items() if seen is not None}
        return split

    def whole(self, prompt: Prompt) -> Prompt:
        """Return a prompt of the pool as it was before any shortening. Votes are stored under that."""
        return self._whole.get(prompt, prompt)

    def select(self, comparisons: Iterable[Comparison], *sides: Side) -> list[Comparison]:
        """Return the comparisons whose prompts are on one of these sides."""
        return [comparison for comparison in comparisons if self[comparison.prompt].side in sides]

    def holds_back_training_of(self, other: "Split") -> bool:
        """Return whether this split keeps from training some prompt that the other split trains on."""
        shared = (row.prompt for row in other.prompts if row.side == "train" and row.prompt in self)
        return any(self[prompt].side != "train" for prompt in shared)

    def is_judges(self, prompt: Prompt, share: float) -> bool:
        """Return whether a training prompt is in the `share` that trains the `holdout` judge, not the reward model."""
        return derive_seed("judge", self[prompt].family) % 10_000 < share * 10_000


def trained_on(split: Split, rows: Sequence[PromptRow], similarity: float) -> list[bool]:
    """Return, for each row, whether it is a training prompt or, if the split lacks it, in a family with one."""
    training = [row for row in split.prompts if row.side == "train"]
    return _among_or_alike(training, split, rows, similarity)


def held_back(split: Split, rows: Sequence[PromptRow], similarity: float) -> list[bool]:
    """Return, for each row, whether it is a held-back prompt or, if the split lacks it, in a family with one."""
    not_training = [row for row in split.prompts if row.side != "train"]
    return _among_or_alike(not_training, split, rows, similarity)


def _among_or_alike(
    targets: Sequence[PromptRow], split: Split, rows: Sequence[PromptRow], similarity: float
) -> list[bool]:
    """Return, for each row, whether it is one of `targets` or is new to the split and in a family with one."""
    matching = {row.prompt for row in targets}
    new_rows = {row.prompt: row for row in rows if row.prompt not in split}
    if new_rows:
        combined = [*targets, *new_rows.values()]
        for family in find_families(combined, similarity):
            has_target = family[0] < len(targets)  # a family's indices are sorted, and the targets come first
            if has_target:
                matching.update(combined[index].prompt for index in family)
    return [row.prompt in matching for row in rows]


def across_families(rows: Sequence[SplitPrompt], count: int) -> list[SplitPrompt]:
    """Return up to `count` rows, one from each family in turn: a second from the same family is far less evidence."""
    return round_robin(rows, lambda row: row.family, count)


def round_robin(items: Sequence[T], group_of: Callable[[T], Hashable], count: int) -> list[T]:
    """Return up to `count` items, round-robin: the first of every group, then the second of every group, and so on."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(group_of(item), []).append(item)
    interleaved = chain.from_iterable(zip_longest(*groups.values()))
    without_padding = (item for item in interleaved if item is not None)
    return list(islice(without_padding, count))


def extend_split(
    earlier: Split, pool: Sequence[PromptRow], others: Sequence[PromptRow], settings: SplitSettings, seed: int
) -> Split:
    """Return the earlier split with the prompts that it lacks added, each on a side.

    `pool` is the prompts that policies will answer, and `others` are those known only from preferences.
    """
    variants: dict[Prompt, list[PromptRow]] = {}  # the rows that share each prompt, and differ in another column
    for row in distinct_rows(pool):
        variants.setdefault(row.prompt, []).append(row)
    kept = _with_current_pool(earlier, variants)
    offered = {row.prompt: [row] for row in reversed(others)} | variants  # reversed, so that the first row counts
    rows = [*kept, *(row for prompt in offered if prompt not in earlier for row in offered[prompt])]

    def family_name(family: list[int]) -> str:
        """The least of its prompts' seeded hashes. Sorting by it shuffles the families, whatever the rows' order."""
        return min(digest(seed, as_json(rows[index].prompt))[:16] for index in family)

    # The pool and the other prompts each fill the sides' shares on their own.
    pool_counts = Counter(row.side for row in kept if row.in_pool)
    other_counts = Counter(row.side for row in kept if not row.in_pool)
    added = []
    families = find_families(rows, settings.similarity, settings.by)
    # Earlier families keep their order, since tests have used them from the first on.
    for family in sorted(families, key=lambda family: (min(family[0], len(kept)), family_name(family))):
        placed = [kept[index] for index in family if index < len(kept) and kept[index].side != "aside"]
        unplaced = [rows[index] for index in family if index >= len(kept)]
        unplaced.sort(key=lambda row: repr(row.prompt))
        in_pool = any(row.prompt in variants for row in unplaced)
        counts = pool_counts if in_pool else other_counts
        side = _inherited_side(placed) if placed else _most_underfilled_side(counts, settings, in_pool)
        name = placed[0].family if placed else family_name(family)
        counts[side] += len(unplaced)
        for row in unplaced:
            added.append(SplitPrompt(row.prompt, row.extra, side=side, family=name, in_pool=row.prompt in variants))
    return Split(kept + added)


def distinct_rows(rows: Iterable[PromptRow]) -> list[PromptRow]:
    """Return the rows without those that repeat an earlier one in every column."""
    return list({(row.prompt, digest(row.extra)): row for row in rows}.values())


def _with_current_pool(earlier: Split, variants: Mapping[Prompt, list[PromptRow]]) -> list[SplitPrompt]:
    """Return the earlier rows, each in the pool with its current columns or out of it, and then their new variants."""
    unplaced = {prompt: iter(rows) for prompt, rows in variants.items() if prompt in earlier}
    kept = []
    for row in earlier.prompts:
        current = next(unplaced.get(row.prompt, iter(())), None)
        kept.append(replace(row, in_pool=True, extra=current.extra) if current else replace(row, in_pool=False))
    for prompt, rows in unplaced.items():
        kept += [replace(earlier[prompt], in_pool=True, extra=row.extra) for row in rows]
    return kept


def _inherited_side(placed: Sequence[SplitPrompt]) -> Side:
    """Return the side for a family's new prompts: that of its earlier ones, or `aside` if those are on several."""
    if len({row.side for row in placed}) > 1:
        return "aside"
    return placed[0].side


def _most_underfilled_side(counts: Counter[Side], settings: SplitSettings, in_pool: bool) -> Side:
    """Return the side with the fewest prompts for its share. Validation and test take only the pool's prompts."""
    shares: dict[Side, float] = {"heldout": settings.heldout}
    if in_pool:
        shares["validation"] = settings.validation
        shares["test"] = settings.test
    shares = {"train": 1 - sum(shares.values()), **shares}
    open_sides = [side for side in shares if shares[side] and (side == "train" or counts[side] < LARGEST[side])]
    return min(open_sides, key=lambda side: counts[side] / shares[side])


def side_sizes(split: Split) -> Counter[Side]:
    """Count each side's prompts. Validation and the test have a use only for those that policies answer."""
    return Counter(row.side for row in split.prompts if row.in_pool or row.side not in ("validation", "test"))
