"""The language-modelling loss, on response tokens alone."""

from collections.abc import Sequence

from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.trunk import Episode


def accumulate_likelihood(
    decoder: Decoder, optimiser: Optimiser, episodes: Sequence[Episode], scale: float = 1.0
) -> float:
    """Add `scale` times the gradient of the mean of -log π over the responses' tokens. Returns that mean."""
    tokens, total = sum(len(episode.response) for episode in episodes), 0.0
    for part in decoder.trunk.passes(episodes):
        scored = decoder.loss(episodes[part.rows], _summed(-scale * part.weight / tokens))
        optimiser.backward(scored.loss)
        total -= part.weight * float(scored.log_probs.sum()) / tokens
    return decoder.hardware.group.total({"loss": total})["loss"]


def _summed(factor: float) -> TokenLoss:
    return TokenLoss(lambda tokens, log_probs, entropy: factor * log_probs.sum())
