"""Which side each prompt is on. Once given, a side never changes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import Literal, TypeVar

from rlhf_core.data.families import find_families
from rlhf_core.data.records import Comparison, Prompt, PromptRow, as_json
from rlhf_core.data.settings import SplitSettings
from rlhf_core.hashing import derive_seed, digest

T = TypeVar("T")
Side = Literal["train", "heldout", "validation", "test", "aside"]
# The sides whose votes measure a reward. The test side is kept from every choice but the promotion.
MEASURED: tuple[Side, ...] = ("heldout", "validation")
# Past these sizes a measurement gains little, and the prompts are better spent on training.
LARGEST: dict[Side, int] = {"heldout": 5_000, "validation": 2_000, "test": 20_000}


@dataclass(frozen=True, kw_only=True)
class SplitPrompt(PromptRow):
    side: Side
    family: str
    in_pool: bool  # whether policies answer it; the others are known only from preferences or from earlier rounds


class Split:
    """Prompts in the order in which they were given a side. New ones are only ever appended."""

    def __init__(self, prompts: Sequence[SplitPrompt] = ()) -> None:
        self.prompts = list(prompts)
        self._by_prompt = {row.prompt: row for row in prompts}

    def __getitem__(self, prompt: Prompt) -> SplitPrompt:
        return self._by_prompt[prompt]

    def pool(self, side: Side) -> list[SplitPrompt]:
        return [row for row in self.prompts if row.side == side and row.in_pool]

    def __contains__(self, prompt: Prompt) -> bool:
        return prompt in self._by_prompt

    def select(self, comparisons: Iterable[Comparison], *sides: Side) -> list[Comparison]:
        return [comparison for comparison in comparisons if self[comparison.prompt].side in sides]

    def holds_back_training_of(self, other: "Split") -> bool:
        shared = (row.prompt for row in other.prompts if row.side == "train" and row.prompt in self)
        return any(self[prompt].side != "train" for prompt in shared)

    def is_judges(self, prompt: Prompt, share: float) -> bool:
        """Whether a training prompt belongs to the `holdout` judge and not to the reward model."""
        return derive_seed("judge", self[prompt].family) % 10_000 < share * 10_000


def trained_on(split: Split, rows: Sequence[PromptRow], similarity: float) -> list[bool]:
    """Whether each is a training prompt or, if the split does not know it, of the same family as one."""
    return _akin_to([row for row in split.prompts if row.side == "train"], split, rows, similarity)


def held_back(split: Split, rows: Sequence[PromptRow], similarity: float) -> list[bool]:
    """The same for the prompts that no training may see."""
    return _akin_to([row for row in split.prompts if row.side != "train"], split, rows, similarity)


def _akin_to(known: Sequence[PromptRow], split: Split, rows: Sequence[PromptRow], similarity: float) -> list[bool]:
    new = list({row.prompt: row for row in rows if row.prompt not in split}.values())
    every, seen = [*known, *new], {row.prompt for row in known}
    for family in find_families(every, similarity) if new else ():
        seen |= {every[index].prompt for index in family if family[0] < len(known)}
    return [row.prompt in seen for row in rows]


def across_families(rows: Sequence[SplitPrompt], count: int) -> list[SplitPrompt]:
    """One from each family in turn, since a second from the same family is far less evidence."""
    return in_turns(rows, lambda row: row.family, count)


def in_turns(items: Sequence[T], group_of: Callable[[T], Hashable], count: int) -> list[T]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(group_of(item), []).append(item)
    return list(islice((item for lap in zip_longest(*groups.values()) for item in lap if item is not None), count))


def extend_split(
    earlier: Split, pool: Sequence[PromptRow], others: Sequence[PromptRow], settings: SplitSettings, seed: int
) -> Split:
    """Give sides to the prompts that `earlier` lacks. `pool` is what policies will answer."""
    pooled = {row.prompt: row for row in reversed(pool)}
    kept = [
        replace(row, in_pool=row.prompt in pooled, extra=pooled.get(row.prompt, row).extra) for row in earlier.prompts
    ]
    known = {row.prompt for row in kept}
    new = {row.prompt: row for row in reversed(others)} | pooled
    rows = [*kept, *(row for prompt, row in new.items() if prompt not in known)]

    def name(family: list[int]) -> str:
        return min(digest(seed, as_json(rows[index].prompt))[:16] for index in family)

    counts = {flag: Counter(row.side for row in kept if row.in_pool == flag) for flag in (True, False)}
    added = []
    for family in sorted(find_families(rows, settings.similarity, settings.by), key=name):
        old = [kept[index] for index in family if index < len(kept) and kept[index].side != "aside"]
        fresh = sorted((rows[index] for index in family if index >= len(kept)), key=lambda row: repr(row.prompt))
        in_pool = any(row.prompt in pooled for row in fresh)
        side: Side
        if len({row.side for row in old}) > 1:
            side = "aside"
        else:
            side = old[0].side if old else _neediest_side(counts[in_pool], settings, in_pool)
        counts[in_pool][side] += len(fresh)
        label = old[0].family if old else name(family)
        added += [SplitPrompt(r.prompt, r.extra, side=side, family=label, in_pool=r.prompt in pooled) for r in fresh]
    return Split(kept + added)


def _neediest_side(counts: Counter[Side], settings: SplitSettings, in_pool: bool) -> Side:
    shares: dict[Side, float] = {"heldout": settings.heldout}
    if in_pool:
        shares |= {"validation": settings.validation, "test": settings.test}
    shares = {"train": 1 - sum(shares.values()), **shares}
    open_sides = [side for side in shares if shares[side] and (side == "train" or counts[side] < LARGEST[side])]
    return min(open_sides, key=lambda side: counts[side] / shares[side])
