"""Giving stored answers the loss mask of the algorithm that learns from them, as DPO and KTO do."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from rlhf_core.data.records import Prompt, PromptRow
from rlhf_core.episodes.types import Turn
from rlhf_core.models.encoding import Exchange
from rlhf_core.policy.algorithm import Algorithm
from rlhf_core.policy.online import require_shape
from rlhf_core.policy.rollout import Rollout


def with_loss_masks(
    algorithm: Algorithm, prompts: Sequence[Prompt], texts: Sequence[str], exchanges: Sequence[Exchange]
) -> list[Exchange]:
    """The exchanges, each with the tokens that the algorithm's `loss_mask` leaves out marked as not learned.

    It is shown them as a rollout. Nothing has sampled or scored them, so the scores and log-probabilities are NaN.
    """
    if type(algorithm).loss_mask is Algorithm.loss_mask:
        return list(exchanges)
    lengths = torch.tensor([len(exchange.response) for exchange in exchanges])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    unknown = torch.full(mask.shape, torch.nan)
    answers = []
    for exchange, text in zip(exchanges, texts, strict=True):
        by_token = unknown[0, : len(exchange.response)]
        answers.append(Turn(exchange, True, log_probs=by_token, entropies=by_token, values=by_token, text=text))
    rollout = Rollout(
        prompts=[PromptRow(prompt) for prompt in prompts],
        answers=answers,
        proxy=[None] * len(exchanges),
        scores=unknown[:, 0],
        is_scored=torch.ones(len(exchanges), dtype=torch.bool),
        mask=mask,
        loss_mask=mask.clone(),
        log_probs=unknown,
        importance_weights=torch.ones(mask.shape),
        reference_log_probs=unknown,
        metrics={},
        versions={},
    )
    chosen = algorithm.loss_mask(rollout)
    require_shape(chosen, [mask.shape], algorithm, "loss_mask")
    flags = zip(exchanges, chosen.bool().tolist(), strict=True)
    return [replace(exchange, loss_mask=tuple(row[: len(exchange.response)])) for exchange, row in flags]
