"""The language-modelling loss, on response tokens alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.encoding import Exchange


def accumulate_likelihood(
    decoder: Decoder,
    optimiser: Optimiser,
    exchanges: Sequence[Exchange],
    scale: float = 1.0,
    loss_masks: Sequence[Tensor] | None = None,
) -> float:
    """Add `scale` times the gradient of the mean of -log π over the responses' tokens. Returns that mean.

    `loss_masks` has a flag for each token of each response, True where the token counts. Default: the
    exchanges' own.
    """
    if loss_masks is None:
        is_learned = [flag for exchange in exchanges for flag in exchange.learned]
        lengths = [len(exchange.response) for exchange in exchanges]
        loss_masks = torch.tensor(is_learned, device=decoder.hardware.device).split(lengths)
    token_count = max(1, int(torch.cat(list(loss_masks)).sum()))

    mean_loss = 0.0
    for part in decoder.trunk.passes(exchanges):
        loss_mask = torch.cat(list(loss_masks[part.rows]))
        factor = -scale * part.weight / token_count
        scored = decoder.loss(exchanges[part.rows], _sum_of_log_probs(loss_mask, factor))
        optimiser.backward(scored.loss)
        log_likelihood = float(scored.log_probs.where(loss_mask, 0.0).sum())
        mean_loss -= part.weight * log_likelihood / token_count
    return decoder.hardware.group.total({"loss": mean_loss})["loss"]


def _sum_of_log_probs(loss_mask: Tensor, factor: float) -> TokenLoss:
    """The loss that is `factor` times the sum of the log-probabilities in the mask."""

    def loss_of_chunk(tokens: slice, log_probs: Tensor, entropy: Tensor) -> Tensor:
        return factor * log_probs.where(loss_mask[tokens], 0.0).sum()

    return TokenLoss(loss_of_chunk)
