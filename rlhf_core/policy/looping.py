"""Teaching a policy not to loop, by unlikelihood training on its own greedy answers (Welleck et al. 2020).

Rollouts are sampled, and chance soon gets a sampled answer out of a loop. So the reward never sees the loops that a
greedy answer falls into, and RL is free to make them worse.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from rlhf_core.data.records import Prompt
from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.generation.loops import loops, ngrams
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.samples import Sample
from rlhf_core.generation.serving import TokenChoice
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.models.encoding import Tokens
from rlhf_core.models.settings import USUAL_ANSWER_TOKENS

PHRASE_TOKENS = 4
# Only a loop's first repeats are penalised. There the policy is still in two minds, and little need change.
PENALISED_TOKENS = 48
# An answer that is given up is stuck if this share of its last tokens are repeats.
TAIL_TOKENS = 64
STUCK = 0.4


def accumulate_unlikelihood(
    policy: Policy, optimiser: Optimiser, prompts: Sequence[Prompt], weight: float
) -> dict[str, float]:
    """Answer the prompts greedily, and add the gradient of -log(1 - π) at the first repeats of each answer that loops.

    An answer that does not loop adds nothing, however often it uses a name or a phrase. Returns metrics.
    """
    length = max(USUAL_ANSWER_TOKENS, policy.sampling.max_new_tokens)
    length = min(length, policy.serving_limit or length)
    samples = policy.sample(policy.encode(prompts), [0] * len(prompts), length, served=TokenChoice())

    episodes = []
    masks = []
    for sample in filter(_is_stuck, samples):
        is_repeat = _repeats(sample.episode.response)
        end = [index for index, flag in enumerate(is_repeat) if flag][:PENALISED_TOKENS][-1] + 1
        episodes.append(replace(sample.episode, response=sample.episode.response[:end]))
        masks.append(torch.tensor(is_repeat[:end], device=policy.hardware.device))

    decoder = policy.decoder.untempered()
    for part in decoder.trunk.passes(episodes) if episodes else ():
        factor = weight * part.weight / (len(prompts) * PENALISED_TOKENS)
        optimiser.backward(decoder.loss(episodes[part.rows], _unlikelihood(torch.cat(masks[part.rows]), factor)).loss)
    return {"policy/greedy_loops": len(episodes) / len(prompts)}


def _is_stuck(sample: Sample) -> bool:
    is_repeat = _repeats(sample.episode.response)
    has_a_stuck_end = not sample.finished and fmean(is_repeat[-TAIL_TOKENS:]) > STUCK
    return any(is_repeat) and (loops(sample.episode.response) or has_a_stuck_end)


def _repeats(response: Tokens) -> list[bool]:
    """For each token, whether it ends a phrase that the response has used before."""
    flags = [False] * min(len(response), PHRASE_TOKENS - 1)
    seen = set()
    for phrase in ngrams(response, PHRASE_TOKENS):
        flags.append(phrase in seen)
        seen.add(phrase)
    return flags


def _unlikelihood(mask: Tensor, factor: float) -> TokenLoss:
    def loss_of_chunk(tokens: slice, log_probs: Tensor, entropy: Tensor) -> Tensor:
        losses = -(1.001 - log_probs.exp()).log()  # a little over 1, so that a certain token's loss is finite
        return factor * losses.where(mask[tokens], 0.0).sum()

    return TokenLoss(loss_of_chunk)
