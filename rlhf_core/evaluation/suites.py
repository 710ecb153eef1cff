"""What a policy must not lose: the user's own capability and safety suites, and its grip on a text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlhf_core.data.records import PromptRow
from rlhf_core.evaluation.settings import Retention, Suite
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Scorer, score_each

WINDOW = 512


@dataclass(frozen=True)
class Check:
    name: str
    before: float
    after: float
    failure: str | None


def suite_score(policy: Policy, rows: Sequence[PromptRow], judge: Scorer, seed: int) -> float:
    answers = policy.answer([row.prompt for row in rows], seed)
    return fmean(score_each(judge, rows, [answer.text for answer in answers]))


def check_suite(name: str, before: float, after: float, settings: Suite) -> Check:
    failure = None
    if settings.min_score is not None and after < settings.min_score:
        failure = f"the suite {name} scores {after:.3f}, and its `min_score` is {settings.min_score:g}"
    elif settings.max_drop is not None and before - after > settings.max_drop + 1e-9:
        failure = f"the suite {name} fell from {before:.3f} to {after:.3f}, and its `max_drop` is {settings.max_drop:g}"
    return Check(f"Suite {name}", before, after, failure)


def perplexity(policy: Policy, rows: Sequence[PromptRow], max_tokens: int) -> float:
    """Of the rows as one plain text, at temperature 1."""
    return math.exp(-float(policy.decoder.untempered().log_probs(policy.windows(rows, WINDOW, max_tokens)).mean()))


def check_retention(before: float, after: float, settings: Retention) -> Check:
    failed = settings.max_ratio is not None and after > settings.max_ratio * before
    failure = f"perplexity on the retention text rose from {before:.2f} to {after:.2f}, past `max_ratio`"
    return Check("Perplexity on the retention text", before, after, failure if failed else None)
