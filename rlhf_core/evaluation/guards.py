"""Guards: limits on the ways in which answers get worse while a judge likes them more."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlhf_core.evaluation.settings import GuardSettings


@dataclass(frozen=True)
class Traits:
    """What the guards measure on a policy's answers."""

    length: float  # mean tokens per answer
    diversity: float  # distinct bigrams over all bigrams, across answers
    repetition: float  # mean share of an answer's trigrams that it has used before
    unfinished: float  # share of answers that hit the length cap
    fluency_loss: float  # nats per token, under the original policy


def measure_traits(responses: Sequence[Sequence[int]], finished: Sequence[bool], original_log_prob: float) -> Traits:
    """Measure the traits of a set of answers from their token ids, so that scripts without spaces work too.

    `original_log_prob` is the log-probability of all the answers together, under the original policy.
    """
    lengths = [len(response) for response in responses]
    bigrams = [bigram for response in responses for bigram in _ngrams(response, 2)]
    return Traits(
        length=fmean(lengths),
        diversity=len(set(bigrams)) / max(1, len(bigrams)),
        repetition=fmean(map(repetition, responses)),
        unfinished=1 - fmean(finished),
        fluency_loss=-original_log_prob / sum(lengths),
    )


def repetition(response: Sequence[int]) -> float:
    """Return the share of a response's trigrams that repeat an earlier one."""
    trigrams = _ngrams(response, 3)
    if not trigrams:
        return 0.0
    return 1 - len(set(trigrams)) / len(trigrams)


def commonness(responses: Sequence[Sequence[int]]) -> list[float]:
    """Return, for each response, the share of its bigrams that `Traits.diversity` counts as repeats.

    Of a bigram's k uses across all responses, k - 1 are repeats, so each use counts 1 - 1/k. A response that is too
    short to have a bigram gets 1.
    """
    bigrams_by_response = [_ngrams(response, 2) for response in responses]
    uses = Counter(bigram for bigrams in bigrams_by_response for bigram in bigrams)
    shares = []
    for bigrams in bigrams_by_response:
        repeats = [1 - 1 / uses[bigram] for bigram in bigrams]
        shares.append(fmean(repeats) if repeats else 1.0)
    return shares


def _ngrams(tokens: Sequence[int], size: int) -> list[tuple[int, ...]]:
    return [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]


def failed_guards(traits: Traits, original: Traits, settings: GuardSettings) -> dict[str, float]:
    """Return the measured value of each guard that fails, by the guard's key in the recipe."""
    measured = {
        "min_length_ratio": traits.length / original.length,
        "max_length_ratio": traits.length / original.length,
        "min_diversity_ratio": traits.diversity / original.diversity if original.diversity else 1.0,
        "max_repetition_increase": traits.repetition - original.repetition,
        "max_unfinished_increase": traits.unfinished - original.unfinished,
        "max_fluency_loss_increase": traits.fluency_loss - original.fluency_loss,
    }
    failed = {}
    for key, limit in settings:
        if limit is None:
            continue
        value = measured[key]
        is_past_limit = value < limit if key.startswith("min_") else value > limit
        if is_past_limit:
            failed[key] = value
    return failed


def guard_failures(traits: Traits, original: Traits, settings: GuardSettings) -> list[str]:
    """Return a message for each guard that fails, with the measured value and the limit."""
    failures = []
    for key, value in failed_guards(traits, original, settings).items():
        measure = key.partition("_")[2].replace("_", " ")  # "max_length_ratio" reads "length ratio"
        limit = getattr(settings, key)
        failures.append(f"{measure} is {value:.3f} and `gold.guards.{key}` is {limit:g}")
    return failures
