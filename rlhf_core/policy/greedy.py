"""Teaching a policy, on its own greedy answers, not to loop and not to run past the served limit.

Rollouts are sampled, and chance soon gets a sampled answer out of a loop or ends it. They may also be only openings.
So the reward never sees these faults of a greedy answer, and RL is free to make them worse.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf_core.data.reasoning import without_reasoning
from rlhf_core.data.records import Prompt
from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.episodes.play import play
from rlhf_core.episodes.types import Episode
from rlhf_core.generation.loops import loops, ngrams
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.samples import Sample
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import USUAL_ANSWER_TOKENS

PHRASE_TOKENS = 4
# Only a loop's first repeats are penalised. There the policy is still in two minds, and little need change.
PENALISED_TOKENS = 48
# A stretch of an answer is stuck if this share of its tokens are repeats.
STRETCH_TOKENS = 64
STUCK = 0.4
# The one token that ends an answer weighs as much as this many of a loop's.
ENDING_WEIGHT = 3


class End(NamedTuple):
    """An answer whose last token ends it, and the probability that the policy is to give that token."""

    exchange: Exchange
    chance: float


def greedy_samples(policy: Policy, prompts: Sequence[Prompt]) -> list[Sample]:
    """The answers that a client gets who asks the served model for a temperature of 0."""
    return [episode.reply for episode in play(policy, prompts, 0, "greedy", max_new_tokens=_tokens_to_write(policy))]


def greedy_turns(policy: Policy, episodes: Sequence[Episode], step: int) -> list[Sample]:
    """The same in the place of one turn of each episode, which changes from step to step. No tool is run."""
    prompts = [episode.turns[step % len(episode.turns)].exchange.prompt for episode in episodes]
    return policy.sample(prompts, [0] * len(prompts), _tokens_to_write(policy), served=policy.token_choice.greedy())


def accumulate_greedy_losses(
    policy: Policy, original: Policy | None, optimiser: Optimiser, samples: Sequence[Sample], weight: float
) -> dict[str, float]:
    """Add the gradient against those of the policy's greedy samples that loop or run on. Returns metrics.

    An answer that ends within the length cap of training is left to the reward. With no `original` to hold them in
    place, no ends are taught.
    """
    stuck = [sample.exchange for sample in samples if _is_stuck(sample)]
    running_on = []
    ends = []
    if original and _tokens_to_write(policy) == policy.serving_limit and policy.encoder.format == "chat":
        running_on = [sample.exchange for sample in samples if _runs_on(policy, sample)]
        finished = [sample.exchange for sample in samples if sample.finished]
        ended_past_cap = [exchange for exchange in finished if len(exchange.response) > policy.sampling.max_new_tokens]
        ends = _ends_to_learn(policy, running_on) + _ends_to_hold(original, ended_past_cap)

    factor = weight / (len(samples) * PENALISED_TOKENS)
    if stuck:
        _discourage_repeats(policy, optimiser, stuck, factor)
    if ends:
        _teach_ends(policy, optimiser, ends, factor * ENDING_WEIGHT)
    return {"policy/greedy_loops": len(stuck) / len(samples), "policy/greedy_run_on": len(running_on) / len(samples)}


def _tokens_to_write(policy: Policy) -> int:
    """The served limit, unless that is so far off that waiting for it would take most of a step."""
    enough_to_loop = max(USUAL_ANSWER_TOKENS, policy.sampling.max_new_tokens)
    limit = policy.serving_limit
    return limit if limit and limit <= 2 * enough_to_loop else enough_to_loop


def _discourage_repeats(policy: Policy, optimiser: Optimiser, stuck: Sequence[Exchange], factor: float) -> None:
    """Add the gradient of the unlikelihood loss -log(1 - π) at each loop's first repeats (Welleck et al. 2020)."""
    exchanges = []
    masks = []
    for exchange in stuck:
        is_repeat = _repeats_in_loop(exchange.response)
        end = [index for index, flag in enumerate(is_repeat) if flag][:PENALISED_TOKENS][-1] + 1
        exchanges.append(replace(exchange, response=exchange.response[:end]))
        masks.append(torch.tensor(is_repeat[:end], dtype=torch.float32, device=policy.hardware.device))
    _accumulate(policy, optimiser, exchanges, [torch.zeros_like(mask) for mask in masks], masks, factor)


def _ends_to_learn(policy: Policy, running_on: Sequence[Exchange]) -> list[End]:
    """Each answer, ended for certain at the place in its last third where an end was likeliest.

    The policy chooses the place, so it is one where an answer can end, such as after an item of a list.
    """
    ends = []
    for exchange, log_probs in _with_log_probs(policy, running_on, instead=policy.closing_token):
        earliest = _last_third(exchange)
        place = earliest + int(log_probs[earliest:].argmax())
        ends.append(End(replace(exchange, response=(*exchange.response[:place], policy.closing_token)), chance=1.0))
    return ends


def _ends_to_hold(original: Policy, finished: Sequence[Exchange]) -> list[End]:
    """Each answer, with the chance that the original gives to its end. Without these, answers get ever shorter."""
    return [End(exchange, float(log_probs[-1].exp())) for exchange, log_probs in _with_log_probs(original, finished)]


def _with_log_probs(
    policy: Policy, exchanges: Sequence[Exchange], instead: int | None = None
) -> list[tuple[Exchange, Tensor]]:
    if not exchanges:
        return []
    log_probs = policy.decoder.untempered().log_probs(exchanges, instead)
    return list(zip(exchanges, log_probs.split([len(exchange.response) for exchange in exchanges]), strict=True))


def _teach_ends(policy: Policy, optimiser: Optimiser, ends: Sequence[End], factor: float) -> None:
    """Add the gradient of the cross-entropy between each end's wanted chance and the policy's."""
    exchanges = [end.exchange for end in ends]
    wanted = [torch.zeros(len(exchange.response), device=policy.hardware.device) for exchange in exchanges]
    unwanted = [torch.zeros_like(weights) for weights in wanted]
    for row, end in enumerate(ends):
        wanted[row][-1] = end.chance
        unwanted[row][-1] = 1 - end.chance
    _accumulate(policy, optimiser, exchanges, wanted, unwanted, factor)


def _accumulate(
    policy: Policy,
    optimiser: Optimiser,
    exchanges: Sequence[Exchange],
    wanted: Sequence[Tensor],
    unwanted: Sequence[Tensor],
    factor: float,
) -> None:
    """Add the gradient of -wanted · log π - unwanted · log(1 - π), given both weights for every response token."""
    decoder = policy.decoder.untempered()
    for part in decoder.trunk.passes(exchanges):
        scale = factor * part.weight
        loss = _cross_entropy(scale * torch.cat(list(wanted[part.rows])), scale * torch.cat(list(unwanted[part.rows])))
        optimiser.backward(decoder.loss(exchanges[part.rows], loss).loss)


def _cross_entropy(wanted: Tensor, unwanted: Tensor) -> TokenLoss:
    def loss_of_chunk(tokens: slice, log_probs: Tensor, entropy: Tensor) -> Tensor:
        log_others = (1.001 - log_probs.exp()).log()  # a little over 1, so that a certain token's loss is finite
        return -(wanted[tokens] * log_probs + unwanted[tokens] * log_others).sum()

    return TokenLoss(loss_of_chunk)


def _is_stuck(sample: Sample) -> bool:
    """Whether a sample was given up while repeating itself. One that ends may repeat for good reason, as JSON does."""
    is_repeat = _repeats(sample.exchange.response)
    if sample.finished or not any(is_repeat):
        return False
    return loops(sample.exchange.response) or fmean(is_repeat[-STRETCH_TOKENS:]) > STUCK


def _runs_on(policy: Policy, sample: Sample) -> bool:
    """Whether a sample is unfinished though not stuck. One that is still reasoning must not be taught to end there."""
    was_cut_by_the_context = len(sample.exchange.response) != policy.serving_limit
    if sample.finished or was_cut_by_the_context or _is_stuck(sample):
        return False
    opening = replace(sample.exchange, response=sample.exchange.response[: _last_third(sample.exchange)])
    return bool(opening.response and without_reasoning(policy.response_text(opening)).strip())


def _last_third(exchange: Exchange) -> int:
    return 2 * len(exchange.response) // 3


def _repeats_in_loop(response: Tokens) -> list[bool]:
    """`_repeats`, less those before the first stretch that is stuck: sound working repeats names and sums too."""
    is_repeat = _repeats(response)
    starts = range(len(response) - STRETCH_TOKENS + 1)
    start = next((start for start in starts if fmean(is_repeat[start : start + STRETCH_TOKENS]) > STUCK), 0)
    return [False] * start + is_repeat[start:]


def _repeats(response: Tokens) -> list[bool]:
    """For each token, whether it ends a phrase that the response has used before."""
    flags = [False] * min(len(response), PHRASE_TOKENS - 1)
    seen = set()
    for phrase in ngrams(response, PHRASE_TOKENS):
        flags.append(phrase in seen)
        seen.add(phrase)
    return flags
