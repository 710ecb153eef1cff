"""Learning from samples that the policy did not quite write: an outside generator's, or those of one step ago.

Shapes: R response tokens, end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from rlhf_core.errors import RlhfError
from rlhf_core.generation.samples import Sample
from rlhf_core.models.decoder import Decoder

S = TypeVar("S", bound=Sample)
LARGEST_WEIGHT = 2.0
# Limits on the mean gap between the generator's log-probabilities and the policy's, in nats a token.
MAX_GAP = 0.25  # rounding explains a fifth of this
MAX_STALE_GAP = 1.0  # here the gap also holds one step's real change, which is largest in Adam's first steps


@dataclass(frozen=True)
class Correction(Generic[S]):
    samples: list[S]  # with the policy's own log-probabilities and values
    weights: Tensor  # [R]: by which each token's loss is multiplied
    metrics: dict[str, float]


def correct(
    samples: Sequence[S], decoder: Decoder, value_head: nn.Module | None, *, stale: bool = False
) -> Correction[S]:
    """Truncated importance sampling: a token's weight is min(π_policy / π_generator, 2).

    `stale` says that the policy has taken a step since it sampled. Raises if the two are too far apart for the weights
    to mend. All processes call this together.
    """
    exchanges = [sample.exchange for sample in samples]
    log_probs, values = decoder.log_probs_and_values(exchanges, value_head)
    log_ratios = log_probs - torch.cat([sample.log_probs for sample in samples])
    gap = float(log_ratios.abs().mean())
    _require_small(gap, stale=stale)
    ratios = log_ratios.exp()
    metrics = {
        "policy/generator_gap": gap,
        "policy/generator_gap_max": float(log_ratios.abs().max()),
        "policy/truncated_weights": float((ratios > LARGEST_WEIGHT).float().mean()),
    }
    lengths = [len(exchange.response) for exchange in exchanges]
    rescored = []
    for sample, own_log_probs, own_values in zip(samples, log_probs.split(lengths), values.split(lengths), strict=True):
        rescored.append(replace(sample, log_probs=own_log_probs, values=own_values))
    return Correction(rescored, ratios.clamp(max=LARGEST_WEIGHT), metrics)


def _require_small(gap: float, *, stale: bool) -> None:
    limit = MAX_STALE_GAP if stale else MAX_GAP
    if gap <= limit:
        return
    cause = "`hardware.generator` has other weights, or does not sample from the whole softmax."
    if stale:
        cause = "The last step was too large for `optimize.overlap`. Lower the learning rate, or turn overlap off."
    raise RlhfError(
        f"The sampled answers' log-probabilities are {gap:.2f} nats a token from the policy's, and up to {limit} can "
        f"be corrected. {cause}"
    )
