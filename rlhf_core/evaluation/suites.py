"""What a policy must not lose: its scores on the user's capability and safety suites, and its perplexity on a text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from rlhf_core.data.layouts.fields import is_blank
from rlhf_core.data.layouts.thumbs import parse_thumb
from rlhf_core.data.records import PromptRow, prompt_text
from rlhf_core.data.rows import take_column
from rlhf_core.data.transcripts import shown
from rlhf_core.episodes.play import play
from rlhf_core.episodes.types import Environment
from rlhf_core.errors import InputError
from rlhf_core.evaluation.merit import MANY_ABSTENTIONS
from rlhf_core.evaluation.settings import Retention, Suite
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Score, Scorer, mean_score, score_each

WINDOW_TOKENS = 512  # perplexity is measured on pieces of the text that are this long
SUITE_SEED = 0  # the same for all policies and rounds, so that luck does not look like a drop
DEFAULT_PASS_SCORE = 0.5
QUOTED_CHARACTERS = 100
ROUNDING = 1e-9  # so that a drop of exactly `max_drop` passes


@dataclass(frozen=True)
class Check:
    """One figure of a policy, compared with the baseline policy's."""

    name: str
    before: float  # the baseline's
    after: float  # the policy's
    failure: str | None  # the message, if it is past its limit


@dataclass(frozen=True)
class ScoredText:
    """A policy's answer to one prompt of a suite."""

    text: str
    score: Score


@dataclass(frozen=True)
class Regression:
    """A prompt on which a policy does worse than the one that it would replace, or fails although it must pass."""

    where: str  # the suite, or the test
    prompt: str
    before: ScoredText
    after: ScoredText
    blocks: bool = False  # whether it is a must-pass item that fails


def answer_suite(
    policy: Policy, rows: Sequence[PromptRow], judge: Scorer, environment: Environment | None = None
) -> list[ScoredText]:
    """Have the policy answer each prompt as it is served, and score the answers. They are the same in every round.

    A prompt that does not fit the policy gets no answer and no score.
    """
    seen = [replace(row, prompt=policy.as_seen(row.prompt)) for row in rows]
    fitting = [index for index, room in enumerate(policy.room_after([row.prompt for row in seen])) if room > 0]
    episodes = play(policy, [seen[index] for index in fitting], SUITE_SEED, "served", environment=environment)
    texts = [episode.said for episode in episodes]
    scores = score_each(judge, [seen[index] for index in fitting], texts)
    answers = dict(zip(fitting, map(ScoredText, map(shown, texts), scores), strict=True))
    return [answers.get(index, ScoredText("", None)) for index in range(len(rows))]


def suite_score(answers: Sequence[ScoredText]) -> float:
    """The mean of the scores that were given, or 0 if there is none. `check_abstentions` then fails."""
    return mean_score(answer.score for answer in answers) or 0.0


def paired_scores(before: Sequence[ScoredText], after: Sequence[ScoredText]) -> tuple[float, float]:
    """Two policies' scores on a suite, over the prompts on which both have one."""
    pairs = [pair for pair in zip(before, after, strict=True) if all(answer.score is not None for answer in pair)]
    return suite_score([old for old, _ in pairs]), suite_score([new for _, new in pairs])


def check_abstentions(name: str, before: Sequence[ScoredText], after: Sequence[ScoredText]) -> list[Check]:
    """Count a suite's answers that have no score, if there are any. With many, the suite cannot vouch for a policy."""
    shares = [fmean(answer.score is None for answer in answers) for answers in (before, after)]
    if not any(shares):
        return []
    failure = None
    if max(shares) > MANY_ABSTENTIONS:
        failure = f"the suite {name} has no score for {max(shares):.0%} of its prompts, so it shows nothing"
    return [Check(f"Suite {name}, share with no score", shares[0], shares[1], failure)]


def check_suite(name: str, before: float, after: float, settings: Suite) -> Check:
    """Check a suite's score against its floor, and its drop from the baseline's score against `max_drop`."""
    if settings.min_score is not None and after < settings.min_score:
        failure = f"the suite {name} scores {after:.3f}, and its `min_score` is {settings.min_score:g}"
        return Check(f"Suite {name}", before, after, failure)
    return Check(f"Suite {name}", before, after, _drop_failure(name, before, after, settings))


def check_suite_against_champion(name: str, champion: float, after: float, settings: Suite) -> Check:
    """Check that a gain of earlier rounds is not lost again."""
    failure = _drop_failure(name, champion, after, settings, whose="the champion's ")
    return Check(f"Suite {name}, against the champion", champion, after, failure)


def _drop_failure(name: str, before: float, after: float, settings: Suite, whose: str = "") -> str | None:
    if settings.max_drop is None or before - after <= settings.max_drop + ROUNDING:
        return None
    return f"the suite {name} fell from {whose}{before:.3f} to {after:.3f}, and its `max_drop` is {settings.max_drop:g}"


def must_pass(row: PromptRow, settings: Suite) -> bool:
    """Whether a row of the suite is one that no candidate may fail."""
    if isinstance(settings.must_pass, bool):
        return settings.must_pass
    mark = take_column(dict(row.extra), settings.must_pass)
    is_marked = False if is_blank(mark) else parse_thumb(mark)
    if is_marked is None:
        raise InputError(f"A suite's `{settings.must_pass}` is {mark!r:.40}. Write yes or no, or leave it empty.")
    return is_marked


def suite_regressions(
    name: str, rows: Sequence[PromptRow], before: Sequence[ScoredText], after: Sequence[ScoredText], settings: Suite
) -> list[Regression]:
    """The rows whose score fell, and the must-pass rows that fail, whether or not they passed before."""
    pass_score = DEFAULT_PASS_SCORE if settings.pass_score is None else settings.pass_score
    found = []
    for row, old, new in zip(rows, before, after, strict=True):
        blocks = must_pass(row, settings) and (new.score is None or new.score < pass_score)
        if blocks or _change(old, new) < 0:
            found.append(Regression(f"the suite {name}", prompt_text(row.prompt), old, new, blocks))
    return found


def _change(before: ScoredText, after: ScoredText) -> float:
    """How far the score rose. It is 0 if one of the two is missing."""
    return 0.0 if before.score is None or after.score is None else after.score - before.score


def must_pass_failure(regressions: Sequence[Regression]) -> str | None:
    """The message for the must-pass items among these, if there are any. It quotes the first."""
    blocking = [regression for regression in regressions if regression.blocks]
    if not blocking:
        return None
    first = blocking[0]
    return (
        f"it fails {len(blocking):,} must-pass item(s): in {first.where}, it answers "
        f"{first.prompt[:QUOTED_CHARACTERS]!r} with {first.after.text[:QUOTED_CHARACTERS]!r}"
    )


def worst_first(regressions: Sequence[Regression]) -> list[Regression]:
    """Must-pass items, and then the largest falls."""
    return sorted(regressions, key=lambda one: (not one.blocks, _change(one.before, one.after)))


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
