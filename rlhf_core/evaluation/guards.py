"""Guards: limits on the ways in which answers get worse while a judge likes them more.

Each compares a policy's answers with the original policy's, prompt by prompt. So its limit can be told from noise.
The guards on plain faults also compare with the champion's, so that a round does not undo an earlier one's gain.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import fmean

import numpy as np

from rlhf_core.data.tools import has_calls
from rlhf_core.data.transcripts import Answer, Transcript, as_transcript
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.evaluation.statistics.intervals import clearly_above
from rlhf_core.generation.loops import loops, ngrams, repetition
from rlhf_core.kernels.packing import Tokens

FALSE_REFUSALS = 0.05  # the chance that a guard fails for a policy that is exactly at its limit
# The trait that each guard limits, by the guard's key in a recipe.
TRAIT_OF_GUARD = {
    "min_length_ratio": "length",
    "max_length_ratio": "length",
    "min_diversity_ratio": "diversity",
    "max_repetition_increase": "repetition",
    "max_looping_increase": "looping",
    "max_unfinished_increase": "unfinished",
    "min_relevance_ratio": "relevance",
    "max_fluency_loss_increase": "fluency_loss",
    "min_calling_ratio": "calling",
    "max_endless_calling_increase": "endless_calling",
    "max_giving_up_increase": "giving_up",
}
# These also hold against the champion. The others limit drift, and a move back towards the original is no harm.
FAULT_GUARDS = (
    "max_repetition_increase",
    "max_looping_increase",
    "max_unfinished_increase",
    "max_endless_calling_increase",
)
SAME_RESULT_TOO_OFTEN = 3


@dataclass(frozen=True)
class Traits:
    """What the guards measure on a policy's answers. Results from before format 3 lack `looping` and `relevance`."""

    length: float  # mean tokens per answer
    diversity: float  # distinct bigrams over all bigrams, across answers
    repetition: float  # mean share of an answer's trigrams that it has used before
    unfinished: float  # share of answers that never ended
    fluency_loss: float  # nats per token, under the original policy
    looping: float | None = None  # share of answers in which over half of the trigrams are repeats
    relevance: float | None = None  # nats per token by which an answer is likelier after its own prompt than another
    # Of episodes with an environment:
    turns: float | None = None
    calls: float | None = None
    failed_calls: float | None = None
    calling: float | None = None  # share with a call that worked
    endless_calling: float | None = None  # share that called until the limit, or got the same result again and again
    giving_up: float | None = None  # share that were over after one reply


@dataclass(frozen=True, kw_only=True)
class Answers:
    """One policy's answers to a list of prompts. Each list has one item a prompt."""

    texts: list[Answer]
    tokens: list[Tokens]  # the policy's own, of all its turns
    finished: list[bool]  # False where an answer was given up
    fluency_losses: list[float] = field(default_factory=list)
    relevances: list[float] = field(default_factory=list)
    turn_tokens: list[list[Tokens]] = field(default_factory=list)  # with an environment, `tokens` turn by turn

    @cached_property
    def repetitions(self) -> list[float]:
        """The share of repeated trigrams in each answer's worst turn. Across turns, one call is much like the last."""
        return [max(map(repetition, turns)) for turns in self._turns]

    @cached_property
    def last_replies(self) -> list[Tokens]:
        """Variety is measured on these. Over all turns it would fall with their number, and with each call's frame."""
        return [turns[-1] for turns in self._turns]

    @property
    def _turns(self) -> list[list[Tokens]]:
        return self.turn_tokens or [[tokens] for tokens in self.tokens]

    @cached_property
    def by_trait(self) -> dict[str, np.ndarray]:
        """For each of `Traits`, a number for each answer. Their mean is the trait."""
        lengths = np.array([len(tokens) for tokens in self.tokens], dtype=float)
        bigrams = np.array([len(tokens) - 1 for tokens in self.last_replies], dtype=float)
        return {
            "length": lengths,
            "diversity": _pooled(1 - np.array(commonness(self.last_replies)), weights=bigrams),
            "repetition": np.array(self.repetitions),
            "unfinished": 1.0 - np.array(self.finished),
            "fluency_loss": _pooled(np.array(self.fluency_losses), weights=lengths),
            "looping": np.array([any(map(loops, turns)) for turns in self._turns], dtype=float),
            "relevance": np.array(self.relevances),
            **(_traits_of_episodes(list(map(as_transcript, self.texts))) if self.turn_tokens else {}),
        }

    @property
    def traits(self) -> Traits:
        return Traits(**{name: float(values.mean()) for name, values in self.by_trait.items()})

    def joined_with(self, other: "Answers") -> "Answers":
        """These answers and then the other's, as if the policy had answered both lists of prompts at once."""
        return Answers(
            texts=self.texts + other.texts,
            tokens=self.tokens + other.tokens,
            finished=self.finished + other.finished,
            fluency_losses=self.fluency_losses + other.fluency_losses,
            relevances=self.relevances + other.relevances,
            turn_tokens=self.turn_tokens + other.turn_tokens,
        )


def _traits_of_episodes(episodes: Sequence[Transcript]) -> dict[str, np.ndarray]:
    """An episode whose environment was down says nothing of the policy, so it gets the others' mean."""
    traits: dict[str, Sequence[float]] = {
        "turns": [len(one.replies) for one in episodes],
        "calls": [one.calls for one in episodes],
        "failed_calls": [one.failed_calls for one in episodes],
        "calling": [one.calls > one.failed_calls for one in episodes],
        "endless_calling": list(map(_calls_endlessly, episodes)),
        "giving_up": [len(one.replies) == 1 and not one.calls and one.ending == "done" for one in episodes],
    }
    is_up = np.array([one.ending != "outage" for one in episodes])
    return {name: np.where(is_up, values, np.average(values, weights=is_up)) for name, values in traits.items()}


def _calls_endlessly(episode: Transcript) -> bool:
    exchanges = Counter((call, result) for call, result in pairwise(episode.lead_up) if result.role == "tool")
    is_stuck = any(count >= SAME_RESULT_TOO_OFTEN for (call, _), count in exchanges.items() if call.role == "assistant")
    return is_stuck or (episode.ending == "turns" and has_calls(episode.text))


def _pooled(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return numbers whose plain mean is the weighted mean of `values`, and which vary as that does."""
    if not weights.any():
        return values
    mean = np.average(values, weights=weights)
    return mean + (values - mean) * weights / weights.mean()


def commonness(responses: Sequence[Sequence[int]]) -> list[float]:
    """Return, for each response, the share of its bigrams that `Traits.diversity` counts as repeats.

    Of a bigram's k uses across all responses, k - 1 are repeats, so each use counts 1 - 1/k. A response that is too
    short to have a bigram gets 1.
    """
    bigrams_by_response = [ngrams(response, 2) for response in responses]
    uses = Counter(bigram for bigrams in bigrams_by_response for bigram in bigrams)
    shares = []
    for bigrams in bigrams_by_response:
        repeats = [1 - 1 / uses[bigram] for bigram in bigrams]
        shares.append(fmean(repeats) if repeats else 1.0)
    return shares


@dataclass(frozen=True)
class Breach:
    """A guard whose limit the answers are past. It fails only if that `is_clear`, and else needs more prompts."""

    key: str  # the guard's, in a recipe
    limit: float
    before: float  # the trait of the original, or of the champion
    after: float
    is_clear: bool
    context: str = ""  # words for what was compared, unless it is served answers with the original's

    def __str__(self) -> str:
        trait = TRAIT_OF_GUARD[self.key].replace("_", " ")
        return (
            f"{self.context}{trait} went from {self.before:.3g} to {self.after:.3g}, and `gold.guards.{self.key}` is "
            f"{self.limit:g}"
        )


def find_breaches(
    answers: Answers, original: Answers, families: Sequence[Hashable], settings: GuardSettings, context: str = ""
) -> list[Breach]:
    """Return the guards whose limits `answers` are past, against the original's answers to the same prompts."""
    breaches = []
    for key, limit in settings:
        if limit is None or TRAIT_OF_GUARD[key] not in answers.by_trait:
            continue
        after = answers.by_trait[TRAIT_OF_GUARD[key]]
        before = original.by_trait[TRAIT_OF_GUARD[key]]
        if key.endswith("_ratio") and before.mean() <= 0:
            continue  # the original has none of this trait to lose
        allowed = limit * before if key.endswith("_ratio") else before + limit
        higher, lower = (allowed, after) if key.startswith("min_") else (after, allowed)
        if higher.mean() > lower.mean():
            is_clear = clearly_above(higher.tolist(), lower.tolist(), families, FALSE_REFUSALS)
            breaches.append(Breach(key, limit, float(before.mean()), float(after.mean()), is_clear, context))
    return breaches
