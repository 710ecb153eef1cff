"""Whether a candidate replaces the champion."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rlhf_core.data.splits import Split, SplitPrompt
from rlhf_core.evaluation.intervals import FEW_FAMILIES, Estimate, prompts_to_tell

ALPHA = 0.05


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
    rows = [(index, row) for index, row in enumerate(split.prompts) if row.side == "test" and row.in_pool]
    seen = {row.family for row in split.prompts[: usage.position]}
    fresh = [(index, row) for index, row in rows if row.family not in seen][:wanted]
    if 2 * len(fresh) >= min(wanted, len(rows)):
        return Draw([row for _, row in fresh], ALPHA, Usage(fresh[-1][0] + 1, usage.reuses))
    k = usage.reuses + 1
    return Draw([row for _, row in rows[-wanted:]], ALPHA / (k * (k + 1)), Usage(rows[-1][0] + 1, k))


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["promoted", "not_better", "guard_failed", "gold_unreliable"]
    reason: str


def decide(over_champion: Estimate, alpha: float, guards: Sequence[str], judge_failures: Sequence[str]) -> Verdict:
    evidence = f"It wins {over_champion} against the champion on {over_champion.count} test prompts"
    evidence += f", at {100 * (1 - alpha):.4g}% confidence."
    if over_champion.families < FEW_FAMILIES:
        evidence += f" With only {over_champion.families} prompt families, the interval is rough."
    if judge_failures:
        return Verdict(
            "gold_unreliable", f"{evidence} But the gold judge failed the gate: {'; '.join(judge_failures)}."
        )
    if guards:
        return Verdict("guard_failed", f"{evidence} A guard failed: {'; '.join(guards)}.")
    if over_champion.low > 0.5:
        return Verdict("promoted", evidence)
    if over_champion.value > 0.5:
        needed = prompts_to_tell(over_champion.value, alpha)
        return Verdict("not_better", f"{evidence} That may be luck: it would take about {needed:,} prompts to tell.")
    return Verdict("not_better", f"{evidence} That is no gain.")
