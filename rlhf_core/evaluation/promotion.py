"""Whether a candidate policy replaces the champion: a sequential test, with one error budget for each champion.

The test takes "looks": it judges some prompts, runs a sign test, and judges more only while the result is unclear.
A family is a group of related prompts. A family is "spent" once a test, a sweep or a comparison has seen it.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rlhf_core.data.splits.sides import Split, SplitPrompt, across_families
from rlhf_core.evaluation.merit import Merit
from rlhf_core.evaluation.statistics.intervals import Estimate, prompts_to_tell
from rlhf_core.evaluation.statistics.sign_test import SignTest, sign_test

ERROR_BUDGET = 0.05
NO_DOUBT = Merit()
CONFIRMING_LOOKS = (25, 50, 100, 200)
MIN_LOOK_GROWTH = 1.25  # a further look costs a share of the level, which a few more prompts do not repay


def level_of(attempt: int) -> float:
    """Return the one-sided error level of a champion's j-th challenger: 0.05 / (j·(j+1)).

    Over all j these add up to 0.05.
    """
    return ERROR_BUDGET / (attempt * (attempt + 1))


def level_of_a_look(attempt: int, looks: Sequence[int]) -> float:
    """Return the largest p-value that passes. Each planned look gets an equal share of the attempt's level."""
    return level_of(attempt) / len(looks)


@dataclass(frozen=True)
class Draw:
    """The prompts that a test may use, in the order in which it takes them."""

    prompts: list[SplitPrompt]
    spent_families: frozenset[str]  # those that an earlier test, sweep or comparison has seen

    def reused(self, count: int) -> int:
        """Return how many of the first `count` prompts belong to a spent family."""
        return sum(row.family in self.spent_families for row in self.prompts[:count])


def draw_test_prompts(split: Split, pool: Sequence[SplitPrompt], first: int, most: int, position: int) -> Draw:
    """Choose up to `most` prompts of `pool` for a test, spread over families.

    The families of the split's first `position` prompts are spent. They are left out as long as the other prompts fill
    half of a first look, which takes `first` prompts. After that the whole pool is used, latest prompts first.
    """
    spent = frozenset(row.family for row in split.prompts[:position])
    fresh = [row for row in pool if row.family not in spent]
    first_look = min(first, len(pool))
    usable = fresh if 2 * len(fresh) >= first_look else pool[::-1]
    return Draw(across_families(usable, most), spent)


def position_after(split: Split, used: Sequence[SplitPrompt], position: int) -> int:
    """Return the position in the split up to which families are spent, once the `used` prompts have been seen too.

    It is just past the first prompt of every used family, and never before the earlier `position`.
    """
    not_reached = {row.family for row in used}
    for index, row in enumerate(split.prompts):
        if row.family in not_reached:
            not_reached.remove(row.family)
            if index >= position:
                position = index + 1
            if not not_reached:
                break
    return position


def plan_looks(first: int, available: int) -> list[int]:
    """Return the numbers of prompts at which the test looks: doubling from `first`, as far as `available` goes."""
    looks = [min(first, available)]
    while available >= MIN_LOOK_GROWTH * looks[-1]:
        looks.append(min(2 * looks[-1], available))
    return looks


@dataclass(frozen=True)
class Look:
    """What the judge has said of all the prompts so far."""

    points: Sequence[float | None]  # the candidate's share of the votes on each prompt, against the champion
    hopeless: bool = False  # something else, such as a guard, already rules a promotion out
    in_doubt: bool = False  # something else, such as a guard near its limit, needs more prompts to tell


@dataclass(frozen=True)
class SequentialTest:
    """The result of testing a candidate against the champion."""

    attempt: int  # on this champion, counted from 1
    looks: list[int]  # the number of prompts at each look, as planned
    signs: SignTest  # at the last look that was taken

    @property
    def alpha(self) -> float:
        """The share of the champion's error budget that this attempt spends."""
        return level_of(self.attempt)

    @property
    def threshold(self) -> float:
        """The largest p-value that passes."""
        return level_of_a_look(self.attempt, self.looks)

    @property
    def passed(self) -> bool:
        """Whether the candidate's lead is too large to be luck."""
        return self.signs.p_value <= self.threshold

    @property
    def families_needed(self) -> int:
        """The fewest families that can pass the test. With fewer, not even winning them all would."""
        return math.ceil(-math.log2(self.threshold))


def run_sequential_test(
    prompts: Sequence[SplitPrompt],
    looks: Sequence[int],
    attempt: int,
    judge_first: Callable[[int], Look],
    must_lead_from: int = 0,
) -> SequentialTest:
    """Take each look in turn, until the candidate passes, stops leading or is ruled out, or the looks run out.

    `judge_first(n)` must return the judge's verdicts on the first n of `prompts`. With fewer prompts than
    `must_lead_from`, a candidate that does not lead gets another look.
    """
    families: list[str] = []
    for count in looks:
        look = judge_first(count)
        families += [row.family for row in prompts[len(families) : count]]
        signs = sign_test(look.points, families)
        test = SequentialTest(attempt, list(looks), signs)
        is_behind = signs.wins <= signs.losses and count >= must_lead_from
        if (test.passed and not look.in_doubt) or look.hopeless or is_behind:
            break
    return test


def run_confirming_test(
    prompts: Sequence[SplitPrompt], attempt: int, judge_first: Callable[[int], Look]
) -> SequentialTest:
    """The second judge's test, in small looks, since each verdict may be a person's.

    `attempt` counts the candidates that this judge has been asked about against this champion.
    """
    first, second, *_, last = CONFIRMING_LOOKS
    looks = plan_looks(first, min(last, len(prompts)))
    return run_sequential_test(prompts, looks, attempt, judge_first, must_lead_from=second)


@dataclass(frozen=True)
class Verdict:
    """What becomes of a candidate, with the reason in words for the user."""

    outcome: Literal["promoted", "not_better", "guard_failed", "gold_unreliable", "rival_better", "not_confirmed"]
    reason: str


def decide(
    test: SequentialTest,
    over_champion: Estimate,
    guards: Sequence[str],
    judge_failures: Sequence[str],
    merit: Merit = NO_DOUBT,
) -> Verdict:
    """Decide whether the candidate is promoted, from its test and its win rate over the champion.

    `guards` are the messages of the guards that the candidate failed, and `judge_failures` are the reasons to distrust
    the gold judge. Any one of them rules a promotion out.
    """
    signs = test.signs
    evidence = _describe(test, over_champion)
    if judge_failures:
        reason = f"{evidence} But the gold judge failed the gate: {'; '.join(judge_failures)}."
        return Verdict("gold_unreliable", reason)
    if merit.p_at_worst > test.threshold:
        reason = f"{evidence} {merit.abstentions} That is too many, or too uneven, for the rest to be trusted."
        return Verdict("gold_unreliable", reason)
    if guards:
        return Verdict("guard_failed", f"{evidence} A guard failed: {'; '.join(guards)}.")
    if is_worse(over_champion):
        return Verdict("not_better", f"{evidence} It is worse than the champion, by more than luck would explain.")
    # With several votes on a prompt, many narrow wins can stand against fewer heavy losses.
    if signs.wins <= signs.losses or over_champion.value <= 0.5:
        return Verdict("not_better", f"{evidence} That is no gain.")
    if test.passed and merit.p_at_equal_length > test.threshold:
        return Verdict(
            "not_better",
            f"{evidence} But its answers are longer, and at equal length luck does as well with probability "
            f"{merit.p_at_equal_length:.2g}.",
        )
    if test.passed:
        return Verdict("promoted", evidence)
    if signs.leaning_families < test.families_needed:
        shortage = f"It takes {test.families_needed} prompt families with a winner to tell"
        return Verdict("not_better", f"{evidence} {shortage}, and there are {signs.leaning_families}.")
    needed = prompts_needed(test)
    return Verdict("not_better", f"{evidence} That may be luck: it would take about {needed:,} prompts to tell.")


def face_rivals(verdict: Verdict, over_rivals: Mapping[str, Estimate], lost_to: Collection[str]) -> Verdict:
    """Add the candidate's win rate over each rival to a verdict. `lost_to` are those that rule a promotion out."""
    reason = verdict.reason
    for name, wins in over_rivals.items():
        loses = ", and so clearly loses" if name in lost_to else ""
        reason += f" Against the rival {name} it wins {wins} of {wins.count:,} prompts{loses}."
    if verdict.outcome in ("promoted", "not_better") and lost_to:
        return Verdict("rival_better", reason)
    if verdict.outcome == "promoted" and not all(wins.count for wins in over_rivals.values()):
        return Verdict("gold_unreliable", f"{reason} Gold gave no verdict against a rival.")
    return Verdict(verdict.outcome, reason)


def decide_confirmation(judge: str, test: SequentialTest, over_champion: Estimate) -> Verdict:
    """Decide on a candidate that gold has passed, from the test by the second judge, which is called `judge`."""
    signs = test.signs
    figures = (
        f"On {signs.prompts:,} fresh pairs, by the word of {judge}, it wins {over_champion}: {signs.wins:,} won, "
        f"{signs.losses:,} lost and {signs.ties:,} tied. Luck does as well with probability {signs.p_value:.2g}, and "
        f"{test.threshold:.2g} or less is needed."
    )
    if test.passed and over_champion.value > 0.5:
        return Verdict("promoted", f"{figures} That confirms it.")
    return Verdict("not_confirmed", f"{figures} That does not confirm it.")


def is_worse(over_champion: Estimate) -> bool:
    """Whether the whole 95% interval of the candidate's win rate over the champion is below one half."""
    return over_champion.high < 0.5


def prompts_needed(test: SequentialTest) -> int:
    """Return the prompts with which the next attempt would confirm a lead like this one, four times in five.

    The candidate must lead. The answer is at least twice the prompts that this test used.
    """
    signs = test.signs
    decided = signs.wins + signs.losses
    two_sided_level = 2 * level_of(test.attempt + 1) / len(test.looks)
    decided_needed = prompts_to_tell(signs.wins / decided, two_sided_level)
    needed = decided_needed * signs.prompts / decided  # ties and abstentions will come at the same rate
    return max(math.ceil(needed), 2 * signs.prompts)


def _describe(test: SequentialTest, over_champion: Estimate) -> str:
    """Return the sentences that state the test's figures, whatever its outcome."""
    signs = test.signs
    if not over_champion.count:
        return "Gold gave no verdict on any test prompt."
    text = (
        f"It wins {over_champion} against the champion on {over_champion.count:,} test prompts: "
        f"{signs.wins:,} won, {signs.losses:,} lost and {signs.ties:,} tied. Luck does as well with probability "
        f"{signs.p_value:.2g}, and attempt {test.attempt} on this champion needs {test.threshold:.2g} or less."
    )
    if len(test.looks) > 1:
        text += f" That is the attempt's {test.alpha:.2g}, shared among the test's {len(test.looks)} possible sizes."
    if signs.unjudged:
        text += f" {signs.unjudged:,} more got no vote (not reached, skipped or unreadable), and are left out."
    return text
