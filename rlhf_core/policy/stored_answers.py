"""Giving stored answers the loss mask of the algorithm that learns from them, as DPO and KTO do."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from rlhf_core.data.records import Prompt, PromptRow
from rlhf_core.generation.policy import Answer
from rlhf_core.models.trunk import Episode
from rlhf_core.policy.algorithms import Algorithm
from rlhf_core.policy.online import require_shape
from rlhf_core.policy.rollout import Rollout


def with_loss_masks(
    algorithm: Algorithm, prompts: Sequence[Prompt], texts: Sequence[str], episodes: Sequence[Episode]
) -> list[Episode]:
    """The episodes, each with the tokens that the algorithm's `loss_mask` leaves out marked as not learned.

    It is shown them as a rollout. Nothing has sampled or scored them, so the scores and log-probabilities are NaN.
    """
    if type(algorithm).loss_mask is Algorithm.loss_mask:
        return list(episodes)
    lengths = torch.tensor([len(episode.response) for episode in episodes])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    unknown = torch.full(mask.shape, torch.nan)
    answers = []
    for episode, text in zip(episodes, texts, strict=True):
        by_token = unknown[0, : len(episode.response)]
        answers.append(Answer(episode, True, log_probs=by_token, entropies=by_token, values=by_token, text=text))
    rollout = Rollout(
        prompts=[PromptRow(prompt) for prompt in prompts],
        answers=answers,
        proxy=[None] * len(episodes),
        scores=unknown[:, 0],
        is_scored=torch.ones(len(episodes), dtype=torch.bool),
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
    flags = zip(episodes, chosen.bool().tolist(), strict=True)
    return [replace(episode, loss_mask=tuple(row[: len(episode.response)])) for episode, row in flags]
