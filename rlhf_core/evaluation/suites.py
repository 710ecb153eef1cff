"""What a policy must not lose: its scores on the user's capability and safety suites, and its perplexity on a text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlhf_core.data.records import PromptRow
from rlhf_core.evaluation.settings import Retention, Suite
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Scorer, score_each

WINDOW_TOKENS = 512  # perplexity is measured on pieces of the text that are this long
ROUNDING = 1e-9  # so that a drop of exactly `max_drop` passes


@dataclass(frozen=True)
class Check:
    """One figure of a policy, compared with the baseline policy's."""

    name: str
    before: float  # the baseline's
    after: float  # the policy's
    failure: str | None  # the message, if it is past its limit


def suite_score(policy: Policy, rows: Sequence[PromptRow], judge: Scorer, seed: int) -> float:
    """Sample one answer to each of a suite's prompts, and return the judge's mean score."""
    answers = policy.answer([row.prompt for row in rows], seed)
    return fmean(score_each(judge, rows, [answer.text for answer in answers]))


def check_suite(name: str, before: float, after: float, settings: Suite) -> Check:
    """Check a suite's score against its floor, and its drop from the baseline's score against `max_drop`."""
    failure = None
    if settings.min_score is not None and after < settings.min_score:
        failure = f"the suite {name} scores {after:.3f}, and its `min_score` is {settings.min_score:g}"
    elif settings.max_drop is not None and before - after > settings.max_drop + ROUNDING:
        failure = f"the suite {name} fell from {before:.3f} to {after:.3f}, and its `max_drop` is {settings.max_drop:g}"
    return Check(f"Suite {name}", before, after, failure)


def perplexity(policy: Policy, rows: Sequence[PromptRow], max_tokens: int) -> float:
    """Return the policy's perplexity, at temperature 1, on the first `max_tokens` of the rows as one plain text."""
    windows = policy.windows(rows, WINDOW_TOKENS, max_tokens)
    log_probs = policy.decoder.untempered().log_probs(windows)
    return math.exp(-float(log_probs.mean()))


def check_retention(before: float, after: float, settings: Retention) -> Check:
    """Check that perplexity on the retention text is within `max_ratio` times the baseline's."""
    failure = None
    if settings.max_ratio is not None and after > settings.max_ratio * before:
        failure = f"perplexity on the retention text rose from {before:.2f} to {after:.2f}, past `max_ratio`"
    return Check("Perplexity on the retention text", before, after, failure)
