"""Whether a candidate replaces the champion: a sequential test, with one error budget for each champion."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from rlhf_core.data.splits import Split, SplitPrompt, across_families
from rlhf_core.evaluation.intervals import Estimate, prompts_to_tell
from rlhf_core.evaluation.sign_test import SignTest, sign_test

ERROR_BUDGET = 0.05
SMALLEST_GROWTH = 1.25  # a further look costs a share of the level, which a few more prompts do not repay


def level_of(attempt: int) -> float:
    """The one-sided level of a champion's j-th challenger: 0.05 / (j·(j+1)). Over all j these add up to 0.05."""
    return ERROR_BUDGET / (attempt * (attempt + 1))


@dataclass(frozen=True)
class Draw:
    """The prompts that a test may use, in the order in which it takes them."""

    prompts: list[SplitPrompt]
    spent_families: frozenset[str]  # those that an earlier test, sweep or comparison has seen

    def reused(self, count: int) -> int:
        """How many of the first `count` prompts are not new."""
        return sum(row.family in self.spent_families for row in self.prompts[:count])


def draw_test_prompts(split: Split, pool: Sequence[SplitPrompt], first: int, most: int, position: int) -> Draw:
    """Up to `most` of `pool`: only new ones while half of a `first` look remains, and after that any.

    The families of the split's first `position` prompts are spent.
    """
    spent = frozenset(row.family for row in split.prompts[:position])
    fresh = [row for row in pool if row.family not in spent]
    enough = 2 * len(fresh) >= min(first, len(pool))
    return Draw(across_families(fresh if enough else pool[::-1], most), spent)


def position_after(split: Split, used: Sequence[SplitPrompt], position: int) -> int:
    """The position in the split up to which families are spent, once these prompts have been seen too."""
    families = {row.family for row in used}
    for index, row in enumerate(split.prompts):
        if row.family in families:
            families.remove(row.family)
            position = max(position, index + 1)
    return position


def plan_looks(first: int, available: int) -> list[int]:
    """The numbers of prompts at which the test looks: doubling from `first`, as far as `available` goes."""
    looks = [min(first, available)]
    while available >= SMALLEST_GROWTH * looks[-1]:
        looks.append(min(2 * looks[-1], available))
    return looks


@dataclass(frozen=True)
class Look:
    """What the judge has said of all the prompts so far."""

    points: Sequence[float | None]  # the candidate's, against the champion
    hopeless: bool = False  # something else, such as a guard, already rules a promotion out


@dataclass(frozen=True)
class SequentialTest:
    attempt: int  # on this champion, counted from 1
    looks: list[int]  # as planned
    signs: SignTest  # at the last look that was taken

    @property
    def alpha(self) -> float:
        return level_of(self.attempt)

    @property
    def threshold(self) -> float:
        """Each planned look gets an equal share of the level."""
        return self.alpha / len(self.looks)

    @property
    def passed(self) -> bool:
        return self.signs.p_value <= self.threshold

    @property
    def families_needed(self) -> int:
        """With fewer, not even winning them all would pass."""
        return math.ceil(-math.log2(self.threshold))


def run_sequential_test(
    prompts: Sequence[SplitPrompt], looks: Sequence[int], attempt: int, judge_first: Callable[[int], Look]
) -> SequentialTest:
    """Have ever more prompts judged while the result is unclear. `judge_first(n)` covers the first n of them."""
    for count in looks:
        look = judge_first(count)
        signs = sign_test(look.points, [row.family for row in prompts[:count]])
        test = SequentialTest(attempt, list(looks), signs)
        if test.passed or look.hopeless or signs.wins <= signs.losses:
            break
    return test


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["promoted", "not_better", "guard_failed", "gold_unreliable"]
    reason: str


def decide(
    test: SequentialTest, over_champion: Estimate, guards: Sequence[str], judge_failures: Sequence[str]
) -> Verdict:
    signs = test.signs
    evidence = _describe(test, over_champion)
    if judge_failures:
        reason = f"{evidence} But the gold judge failed the gate: {'; '.join(judge_failures)}."
        return Verdict("gold_unreliable", reason)
    if guards:
        return Verdict("guard_failed", f"{evidence} A guard failed: {'; '.join(guards)}.")
    # With several votes on a prompt, many narrow wins can stand against fewer heavy losses.
    if signs.wins <= signs.losses or over_champion.value <= 0.5:
        return Verdict("not_better", f"{evidence} That is no gain.")
    if test.passed:
        return Verdict("promoted", evidence)
    if signs.leaning_families < test.families_needed:
        shortage = f"It takes {test.families_needed} prompt families with a winner to tell"
        return Verdict("not_better", f"{evidence} {shortage}, and there are {signs.leaning_families}.")
    needed = prompts_needed(test)
    return Verdict("not_better", f"{evidence} That may be luck: it would take about {needed:,} prompts to tell.")


def prompts_needed(test: SequentialTest) -> int:
    """With which the next attempt would show a lead like this one, four times in five. The candidate must lead."""
    signs = test.signs
    decided = signs.wins + signs.losses
    two_sided = 2 * level_of(test.attempt + 1) / len(test.looks)
    needed = prompts_to_tell(signs.wins / decided, two_sided) * signs.prompts / decided
    return max(math.ceil(needed), 2 * signs.prompts)


def _describe(test: SequentialTest, over_champion: Estimate) -> str:
    signs = test.signs
    text = (
        f"It wins {over_champion} against the champion on {over_champion.count:,} test prompts: "
        f"{signs.wins:,} won, {signs.losses:,} lost and {signs.ties:,} tied. Luck does as well with probability "
        f"{signs.p_value:.2g}, and attempt {test.attempt} on this champion needs {test.threshold:.2g} or less."
    )
    if signs.unjudged:
        text += f" {signs.unjudged:,} more got no vote (not reached, skipped or unreadable), and are left out."
    return text
