"""Whether a candidate replaces the champion."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rlhf_core.data.splits import Split, SplitPrompt, across_families
from rlhf_core.evaluation.intervals import FEW_FAMILIES, Estimate, prompts_to_tell

ALPHA = 0.05
# With fewer, even winning on every one of them happens by luck more than once in twenty.
MIN_FAMILIES = 6


@dataclass(frozen=True)
class Usage:
    """How far earlier rounds got through the test prompts, and how often they had to go back."""

    position: int = 0
    reuses: int = 0


@dataclass(frozen=True)
class Draw:
    prompts: list[SplitPrompt]
    alpha: float
    usage: Usage


def draw_test_prompts(split: Split, wanted: int, usage: Usage) -> Draw:
    """Fresh prompts while half as many as wanted remain; after that, old ones at a tighter level.

    The k-th reuse is tested at ALPHA / (k·(k+1)). These add up to ALPHA, however long a schedule runs.
    """
    rows, seen = split.pool("test"), {row.family for row in split.prompts[: usage.position]}
    drawn, k = across_families([row for row in rows if row.family not in seen], wanted), 0
    if 2 * len(drawn) < min(wanted, len(rows)):
        drawn, k = across_families(rows[::-1], wanted), usage.reuses + 1
    starts = {row.family: index for index, row in reversed(list(enumerate(split.prompts)))}
    position = max(usage.position, 1 + max(starts[row.family] for row in drawn))
    return Draw(drawn, ALPHA / (k * (k + 1)) if k else ALPHA, Usage(position, k or usage.reuses))


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["promoted", "not_better", "guard_failed", "gold_unreliable"]
    reason: str


def decide(over_champion: Estimate, alpha: float, guards: Sequence[str], judge_failures: Sequence[str]) -> Verdict:
    evidence = f"It wins {over_champion} against the champion on {over_champion.count} test prompts"
    evidence += f", at {100 * (1 - alpha):.4g}% confidence."
    if over_champion.families < FEW_FAMILIES:
        evidence += f" The interval is rough: the number of prompt families is only {over_champion.families}."
    if judge_failures:
        return Verdict(
            "gold_unreliable", f"{evidence} But the gold judge failed the gate: {'; '.join(judge_failures)}."
        )
    if guards:
        return Verdict("guard_failed", f"{evidence} A guard failed: {'; '.join(guards)}.")
    if over_champion.families < MIN_FAMILIES:
        return Verdict("not_better", f"{evidence} It takes {MIN_FAMILIES} families to tell: add different prompts.")
    if over_champion.low > 0.5:
        return Verdict("promoted", evidence)
    if over_champion.value > 0.5:
        needed = prompts_to_tell(over_champion.value, alpha)
        return Verdict("not_better", f"{evidence} That may be luck: it would take about {needed:,} prompts to tell.")
    return Verdict("not_better", f"{evidence} That is no gain.")
