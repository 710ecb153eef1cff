"""A causal language model, on the fast path where that is exact and on its plain forward where not."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.kernels.attention import FixedCache, KVCache
from rlhf_core.kernels.head import Head, TokenLoss
from rlhf_core.models.encoding import Tokens
from rlhf_core.models.trunk import Episode, Trunk


@dataclass(frozen=True)
class Scored:
    """A differentiable loss over R response tokens."""

    loss: Tensor
    log_probs: Tensor  # [R], without gradient
    hidden: Tensor  # [R, d], for a critic on the same trunk


class Decoding(Protocol):
    """N rows partway through their responses."""

    hidden: Tensor  # [N, d]

    def logits(self) -> Tensor:
        """[N, V] for the next token."""

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        """Go on with only these rows, in this order, each with its token."""


class Decoder:
    def __init__(self, model: Any, hardware: Hardware, temperature: float = 1.0) -> None:
        self.model = model
        self.hardware = hardware
        self.trunk = Trunk(model, hardware)
        softcap = getattr(model.config, "final_logit_softcapping", None)
        self.head = Head(model.get_output_embeddings(), softcap, temperature, hardware)
        self.trunk.speed_up(self._probe)

    def untempered(self) -> Self:
        """At temperature 1, for text that was not sampled from it."""
        other = copy(self)
        other.head = replace(self.head, temperature=1.0)
        return other

    @torch.no_grad()
    def log_probs(self, episodes: Sequence[Episode]) -> Tensor:
        """[R] for the episodes' response tokens, end to end."""
        with self.hardware.at_hand(self.model):
            if (group := self.hardware.group).size == 1:
                return self._log_probs(episodes)
            sizes = [len(episode.inputs) for episode in episodes]
            return torch.cat(group.divide(sizes, lambda own: [self._log_probs(episodes[own]).cpu()])).to(
                self.hardware.device
            )

    def _log_probs(self, episodes: Sequence[Episode]) -> Tensor:
        if not self.trunk.fast:
            return torch.cat([self._plain(episode)[0] for episode in episodes])
        parts = [episodes[part] for part in self.trunk.parts([episode.inputs for episode in episodes])]
        return torch.cat([self.head.log_probs(self.trunk.response_hidden(p), self._targets(p)) for p in parts])

    def loss(self, episodes: Sequence[Episode], loss: TokenLoss) -> Scored:
        if self.trunk.fast:
            hidden = self.trunk.response_hidden(episodes)
            return Scored(*self.head.loss(hidden, self._targets(episodes), loss), hidden)
        log_probs, entropy, hidden = map(torch.cat, zip(*map(self._plain, episodes), strict=True))
        return Scored(loss.of(slice(None), log_probs, entropy), log_probs.detach(), hidden)

    def loss_of_responses(self, episodes: Sequence[Episode], loss: Callable[[Tensor], Tensor]) -> Tensor:
        """A loss of whole responses' log-probabilities [B]. Its slopes are found first, and then weigh each token."""
        if not self.trunk.fast:
            return loss(per_response(torch.cat([self._plain(episode)[0] for episode in episodes]), episodes))
        hidden, targets = self.trunk.response_hidden(episodes), self._targets(episodes)
        sums = per_response(self.head.log_probs(hidden, targets), episodes).requires_grad_()
        (slopes,) = torch.autograd.grad(value := loss(sums), sums)
        weights = slopes.repeat_interleave(self.trunk.tensor([len(episode.response) for episode in episodes]))
        linear, _ = self.head.loss(hidden, targets, TokenLoss(lambda at, log_probs, _: weights[at] @ log_probs))
        return value.detach() + (linear - linear.detach())

    def start(self, prompts: Sequence[Tokens], new_tokens: int) -> Decoding:
        return CachedDecoding(self, prompts, new_tokens) if self.trunk.fast else PlainDecoding(self, prompts)

    def forward(self, tokens: Tensor, **options: Any) -> Any:
        with self.trunk.running():
            return self.model(input_ids=tokens[None], output_hidden_states=True, **options)

    def _targets(self, episodes: Sequence[Episode]) -> Tensor:
        return self.trunk.tensor(list(chain(*(episode.response for episode in episodes))))

    def _plain(self, episode: Episode) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities, entropies and hidden states of one response."""
        output = self.forward(self.trunk.tensor(episode.inputs), use_cache=False)
        start = len(episode.prompt) - 1
        log_p = (output.logits[0, start:].float() / self.head.temperature).log_softmax(-1)
        chosen = log_p.gather(1, self._targets([episode])[:, None])[:, 0]
        return chosen, -(log_p.exp() * log_p).sum(-1), output.hidden_states[-1][0, start:]

    def _probe(self, episodes: Sequence[Episode]) -> Tensor:
        """Logits after a prompt and after each further token: this passes through packing, cache and head."""
        decoding = self.start([episode.prompt for episode in episodes], len(episodes[0].response))
        logits = [decoding.logits()]
        for tokens in zip(*(episode.response for episode in episodes), strict=True):
            decoding.advance(self.trunk.tensor(range(len(episodes))), self.trunk.tensor(tokens))
            logits.append(decoding.logits())
        return torch.cat(logits)


def per_response(values: Tensor, episodes: Sequence[Episode]) -> Tensor:
    """[R] as the sum over each response, [B]."""
    return torch.stack([own.sum() for own in values.split([len(episode.response) for episode in episodes])])


class CachedDecoding:
    """All rows in one pass. A prompt is read once, however many rows answer it."""

    def __init__(self, decoder: Decoder, prompts: Sequence[Tokens], new_tokens: int) -> None:
        self._trunk, self._head = decoder.trunk, decoder.head
        rows: dict[Tokens, list[int]] = {}
        for row, prompt in enumerate(prompts):
            rows.setdefault(prompt, []).append(row)
        distinct = list(rows)
        self._cache = KVCache(list(rows.values()), self._trunk.tensor([len(p) for p in prompts]), new_tokens)
        last: dict[Tokens, Tensor] = {}
        for part in self._trunk.parts(distinct):
            ends = [end - 1 for end in accumulate(map(len, distinct[part]))]
            hidden = self._trunk.hidden(distinct[part], ends, self._cache, part.start)
            last.update(zip(distinct[part], hidden, strict=True))
        self.hidden = torch.stack([last[prompt] for prompt in prompts])

    def logits(self) -> Tensor:
        return self._head.logits(self.hidden)

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        self._cache.keep(rows)
        self.hidden = self._trunk.step(tokens, self._cache)

    @property
    def capturable(self) -> bool:
        return self._trunk.never_asks_the_host

    def fix_shapes(self) -> None:
        """From here on, all rows go on together by `advance_all`."""
        self._fixed = FixedCache(self._cache)

    def advance_all(self, tokens: Tensor) -> None:
        self.hidden = self._trunk.step(tokens, self._fixed)


class PlainDecoding:
    """Each row alone, with the model's own cache: slow, but right for any architecture."""

    def __init__(self, decoder: Decoder, prompts: Sequence[Tokens]) -> None:
        self._decoder = decoder
        self._read([(decoder.trunk.tensor(prompt), {}) for prompt in prompts])

    def logits(self) -> Tensor:
        return self._logits / self._decoder.head.temperature

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        inputs = []
        for row, token in zip(rows.tolist(), tokens[:, None], strict=True):
            read, cache = self._rows[row]
            inputs.append((torch.cat([read, token]), cache))
        self._read(inputs)

    def _read(self, inputs: Sequence[tuple[Tensor, dict[str, Any]]]) -> None:
        self._rows, logits, hidden = [], [], []
        for tokens, cache in inputs:
            output = self._decoder.forward(tokens[-1:] if cache else tokens, use_cache=True, **cache)
            name = next((key for key in output if key in ("cache", "past_key_values", "cache_params")), None)
            self._rows.append((tokens, {name: output[name]} if name else {}))
            logits.append(output.logits[0, -1].to(torch.float32, copy=True))
            hidden.append(output.hidden_states[-1][0, -1])
        self._logits, self.hidden = torch.stack(logits), torch.stack(hidden)
