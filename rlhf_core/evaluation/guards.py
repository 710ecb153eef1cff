"""Ways in which answers get worse while a judge likes them more."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlhf_core.evaluation.settings import GuardSettings


@dataclass(frozen=True)
class Traits:
    length: float  # tokens
    diversity: float  # distinct bigrams over all bigrams, across answers
    repetition: float  # share of an answer's trigrams that it has used before
    unfinished: float
    fluency_loss: float  # nats a token, under the original policy


def measure_traits(responses: Sequence[Sequence[int]], finished: Sequence[bool], original_log_prob: float) -> Traits:
    """From token ids, so that it works for scripts without spaces. `original_log_prob` is the sum over all."""
    bigrams = [gram for response in responses for gram in _grams(response, 2)]
    return Traits(
        length=fmean(map(len, responses)),
        diversity=len(set(bigrams)) / max(1, len(bigrams)),
        repetition=fmean(map(repetition, responses)),
        unfinished=1 - fmean(finished),
        fluency_loss=-original_log_prob / sum(map(len, responses)),
    )


def repetition(response: Sequence[int]) -> float:
    trigrams = _grams(response, 3)
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def commonness(responses: Sequence[Sequence[int]]) -> list[float]:
    """For each response, the share of its bigrams that diversity counts as repeats."""
    bigrams = [_grams(response, 2) for response in responses]
    uses = Counter(gram for own in bigrams for gram in own)
    return [fmean(1 - 1 / uses[gram] for gram in own) if own else 1.0 for own in bigrams]


def _grams(tokens: Sequence[int], size: int) -> list[tuple[int, ...]]:
    return [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]


def failed_guards(traits: Traits, original: Traits, settings: GuardSettings) -> dict[str, float]:
    """What was measured, for each guard that fails, by its key."""
    measured = {
        "min_length_ratio": traits.length / original.length,
        "max_length_ratio": traits.length / original.length,
        "min_diversity_ratio": traits.diversity / original.diversity if original.diversity else 1.0,
        "max_repetition_increase": traits.repetition - original.repetition,
        "max_unfinished_increase": traits.unfinished - original.unfinished,
        "max_fluency_loss_increase": traits.fluency_loss - original.fluency_loss,
    }
    return {
        name: measured[name]
        for name, limit in settings
        if limit is not None and (measured[name] < limit if name.startswith("min") else measured[name] > limit)
    }


def guard_failures(traits: Traits, original: Traits, settings: GuardSettings) -> list[str]:
    failures = []
    for name, value in failed_guards(traits, original, settings).items():
        measure = name.partition("_")[2].replace("_", " ")
        failures.append(f"{measure} is {value:.3f} and `gold.guards.{name}` is {getattr(settings, name):g}")
    return failures
