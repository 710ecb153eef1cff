"""Log-probabilities and losses of a causal language model.

It takes the first of three paths that is exact for the model:

| Path | Layers | Output layer |
|---|---|---|
| fast | packed, with no padding | in chunks |
| plain | the model's own, on padded batches | in chunks |
| row by row | the model's own forward, on one sequence at a time | the model's own |

Shapes: B responses, R tokens of all the responses end to end, d hidden size.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.kernels.head import Head, TokenLoss
from rlhf_core.kernels.histories import Histories
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.decoding import CachedDecoding, Decoding, PaddedDecoding, PlainDecoding
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.trunk import VERIFIED, VERIFIED_PADDED, Trunk, sequences_of

Path = Literal["fast", "plain", "row by row"]


@dataclass(frozen=True)
class Scored:
    """A differentiable loss over response tokens, with what was computed on the way."""

    loss: Tensor
    log_probs: Tensor  # [R], without gradient
    hidden: Tensor  # [R, d], for a critic on the same trunk


class _PlainOutput(NamedTuple):
    log_probs: Tensor  # [R]
    entropies: Tensor  # [R]
    hidden: Tensor  # [R, d]


class Decoder:
    """A causal language model as its `trunk` (tokens to hidden states) and its `head` (hidden states to logits)."""

    def __init__(self, model: Any, hardware: Hardware, temperature: float = 1.0) -> None:
        self.model = model
        self.hardware = hardware
        self.trunk = Trunk(model, hardware)
        self.head = _head_of(model, temperature, hardware)
        is_verified = self.trunk.layers.config.model_type in VERIFIED | VERIFIED_PADDED
        # False for a model that does more to its hidden states or its logits than `Head` knows of.
        self.head_is_exact = is_verified or self.trunk.probes_agree(self._probe_own_forward, self._probe_head)
        self.decodes_padded = False
        if self.head_is_exact:
            self.trunk.speed_up(self._probe)
        if self.head_is_exact and not self.trunk.fast:
            self.decodes_padded = is_verified or self.trunk.probes_agree(self._probe, self._probe_padded_decoding)

    @property
    def path(self) -> Path:
        if self.trunk.fast:
            return "fast"
        return "plain" if self.decodes_padded else "row by row"

    def untempered(self) -> Self:
        """The same model at temperature 1, for scoring text that was not sampled from it."""
        return self.at_temperature(1.0)

    def at_temperature(self, temperature: float) -> Self:
        other = copy(self)
        other.head = replace(self.head, temperature=temperature)
        return other

    def without_adapters(self) -> Self:
        """The same model, on the same weights, with its LoRA adapters switched off."""
        other = copy(self)
        other.trunk = copy(self.trunk)
        other.trunk.without_adapters = True
        return other

    def log_probs(self, exchanges: Sequence[Exchange], instead: int | None = None) -> Tensor:
        """The log-probability [R] of each response token, without gradient. All processes call this together.

        With `instead`, it is the log-probability that this token had in the place of each.
        """
        log_probs, _ = self.log_probs_and_values(exchanges, value_head=None, instead=instead)
        return log_probs

    @torch.no_grad()
    def log_probs_and_values(
        self, exchanges: Sequence[Exchange], value_head: nn.Module | None, instead: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """`log_probs` and, from the same pass, the head's value [R] before each token. With no head, values are 0."""
        group = self.hardware.group
        with self.hardware.inference(self.model):
            if group.size == 1:
                log_probs, values = self._measure(exchanges, value_head, instead)
                return log_probs, values
            sizes = [sum(map(len, sequences_of([exchange]))) for exchange in exchanges]
            # Each process scores its share of the exchanges, and all receive every result.
            scored = group.work_on_share(
                sizes, lambda share: [self._measure(exchanges[share], value_head, instead).cpu()]
            )
        log_probs, values = torch.cat(group.join(scored), 1).to(self.hardware.device)
        return log_probs, values

    def _measure(self, exchanges: Sequence[Exchange], value_head: nn.Module | None, instead: int | None) -> Tensor:
        """The log-probabilities and the values, [2, R], computed in this process."""
        measures = []
        for log_probs, hidden in self._forward_in_parts(exchanges, instead):
            values = value_head(hidden.float())[:, 0] if value_head else torch.zeros_like(log_probs)
            measures.append(torch.stack([log_probs, values]))
        return torch.cat(measures, 1)

    def _forward_in_parts(self, exchanges: Sequence[Exchange], instead: int | None) -> Iterator[tuple[Tensor, Tensor]]:
        """The response tokens' log-probabilities and hidden states, a micro-batch at a time."""
        if not self.head_is_exact:
            for exchange in exchanges:
                output = self._plain_forward(exchange, instead)
                yield output.log_probs, output.hidden
            return
        parts = list(self.hardware.micro_batches(self.trunk.costs([sequences_of([one]) for one in exchanges])))
        with self.trunk.opening_read_once([exchange.prompt for exchange in exchanges] if len(parts) > 1 else []):
            for part in parts:
                hidden = self.trunk.response_hidden(exchanges[part])
                yield self.head.log_probs(hidden, self._response_tokens(exchanges[part], instead)), hidden

    def loss(self, exchanges: Sequence[Exchange], loss: TokenLoss) -> Scored:
        """A loss that is a sum over the response tokens of one micro-batch."""
        if self.head_is_exact:
            hidden = self.trunk.response_hidden(exchanges)
            value, log_probs = self.head.loss(hidden, self._response_tokens(exchanges), loss)
            return Scored(value, log_probs, hidden)
        outputs = [self._plain_forward(exchange) for exchange in exchanges]
        log_probs = torch.cat([output.log_probs for output in outputs])
        entropies = torch.cat([output.entropies for output in outputs])
        hidden = torch.cat([output.hidden for output in outputs])
        return Scored(loss.of(slice(None), log_probs, entropies), log_probs.detach(), hidden)

    def loss_of_responses(self, exchanges: Sequence[Exchange], loss: Callable[[Tensor], Tensor]) -> Tensor:
        """A loss, such as DPO's, that is a function of the whole responses' log-probabilities [B].

        Across its chunks, the head can only differentiate a sum over tokens. So the loss's slope for each response is
        computed first, and the gradient is that of the tokens' log-probabilities weighted by those slopes.
        """
        if not self.head_is_exact:
            return loss(per_response(self._plain_log_probs(exchanges), exchanges))
        hidden = self.trunk.response_hidden(exchanges)
        tokens = self._response_tokens(exchanges)
        roomy_head = replace(self.head, chunk_factor=2)
        if len(roomy_head.chunks(len(tokens))) == 1:  # it holds every response whole, so the head need not run twice
            whole_loss = TokenLoss(lambda chunk, log_probs, entropies: loss(per_response(log_probs, exchanges)))
            return roomy_head.loss(hidden, tokens, whole_loss)[0]

        response_log_probs = per_response(self.head.log_probs(hidden, tokens), exchanges).requires_grad_()
        value = loss(response_log_probs)
        (slopes,) = torch.autograd.grad(value, response_log_probs)

        lengths = self.trunk.tensor([len(exchange.response) for exchange in exchanges])
        token_weights = _within_loss_masks(slopes.repeat_interleave(lengths), exchanges)
        weighted_sum = TokenLoss(lambda chunk, log_probs, entropies: token_weights[chunk] @ log_probs)
        surrogate, _ = self.head.loss(hidden, tokens, weighted_sum)
        return value.detach() + (surrogate - surrogate.detach())  # the loss's value, with the surrogate's gradient

    def start(self, prompts: Sequence[Tokens], new_tokens: int, histories: Histories | None = None) -> Decoding:
        """Read the prompts, ready to decode up to `new_tokens` more tokens after each.

        Only the fast path takes up `histories`.
        """
        if self.trunk.fast:
            return CachedDecoding(self.trunk, self.head, prompts, new_tokens, histories)
        if self.decodes_padded:
            return PaddedDecoding(self.trunk, self.head, prompts)
        return PlainDecoding(self.model, self.trunk, self.head.temperature, prompts)

    def _response_tokens(self, exchanges: Sequence[Exchange], instead: int | None = None) -> Tensor:
        tokens = self.trunk.tensor(list(chain.from_iterable(exchange.response for exchange in exchanges)))
        return tokens if instead is None else torch.full_like(tokens, instead)

    def _plain_log_probs(self, exchanges: Sequence[Exchange]) -> Tensor:
        return torch.cat([self._plain_forward(exchange).log_probs for exchange in exchanges])

    def _plain_forward(self, exchange: Exchange, instead: int | None = None) -> _PlainOutput:
        """Score one response with the model's own forward."""
        if exchange.later_prompts:
            outputs = [self._plain_forward(turn, instead) for turn in exchange.turns]
            return _PlainOutput(*map(torch.cat, zip(*outputs, strict=True)))
        inputs = self.trunk.tensor(exchange.inputs)[None]
        with self.trunk.running():
            output = self.model(input_ids=inputs, output_hidden_states=True, use_cache=False)
        start = len(exchange.prompt) - 1  # the prompt's last token predicts the response's first
        log_p = (output.logits[0, start:].float() / self.head.temperature).log_softmax(-1)
        chosen = log_p.gather(1, self._response_tokens([exchange], instead)[:, None])[:, 0]
        entropies = -(log_p.exp() * log_p).sum(-1)
        return _PlainOutput(chosen, entropies, output.hidden_states[-1][0, start:])

    def _probe(self, exchanges: Sequence[Exchange]) -> Tensor:
        """The logits after each prompt and each further token. Computing them uses packing, the cache and the head."""
        decoding = self.start([exchange.prompt for exchange in exchanges], len(exchanges[0].response))
        return self._logits_along(decoding, exchanges)

    def _probe_padded_decoding(self, exchanges: Sequence[Exchange]) -> Tensor:
        """As `_probe`, from a batch that first has a repeated row, and drops it."""
        prompts = [exchange.prompt for exchange in exchanges]
        decoding = PaddedDecoding(self.trunk, self.head, [prompts[-1], *prompts])
        rows = self.trunk.tensor(range(1, len(prompts) + 1))
        first_logits = decoding.logits()[rows]
        decoding.advance(rows, self.trunk.tensor([exchange.response[0] for exchange in exchanges]))
        rest = [Exchange(exchange.prompt, exchange.response[1:]) for exchange in exchanges]
        return torch.cat([first_logits, self._logits_along(decoding, rest)])

    def _probe_own_forward(self, exchanges: Sequence[Exchange]) -> Tensor:
        """The logits from which each response token is chosen, by the model's own forward."""
        logits = []
        for exchange in exchanges:
            with self.trunk.running():
                output = self.model(input_ids=self.trunk.tensor(exchange.inputs)[None], use_cache=False)
            logits.append(output.logits[0, len(exchange.prompt) - 1 :].float() / self.head.temperature)
        return torch.cat(logits)

    def _probe_head(self, exchanges: Sequence[Exchange]) -> Tensor:
        return self.head.logits(self.trunk.response_hidden(exchanges))

    def _logits_along(self, decoding: Decoding, exchanges: Sequence[Exchange]) -> Tensor:
        all_rows = self.trunk.tensor(range(len(exchanges)))
        logits = [decoding.logits()]
        for next_tokens in zip(*(exchange.response for exchange in exchanges), strict=True):
            decoding.advance(all_rows, self.trunk.tensor(next_tokens))
            logits.append(decoding.logits())
        return torch.cat(logits)


def _head_of(model: Any, temperature: float, hardware: Hardware) -> Head:
    """The output layer, with what the configuration says that the model does to its logits."""
    config = model.config.get_text_config()
    softcap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
    multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
    divisor = getattr(config, "logits_scaling", None) or 1.0
    return Head(model.get_output_embeddings(), softcap, temperature, hardware.projector, scale=multiplier / divisor)


def per_response(values: Tensor, exchanges: Sequence[Exchange]) -> Tensor:
    """Sum the tokens' values [R] over each response, giving [B]. Tokens outside a loss mask are left out."""
    values = _within_loss_masks(values, exchanges)
    lengths = [len(exchange.response) for exchange in exchanges]
    return torch.stack([response_values.sum() for response_values in values.split(lengths)])


def _within_loss_masks(values: Tensor, exchanges: Sequence[Exchange]) -> Tensor:
    """The tokens' values [R], with 0 for each that its exchange's loss mask leaves out."""
    if all(exchange.loss_mask is None for exchange in exchanges):
        return values
    is_learned = [flag for exchange in exchanges for flag in exchange.learned]
    return values.where(torch.tensor(is_learned, device=values.device), 0.0)
