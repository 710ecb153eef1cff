"""Decoding as a model is served: the same choice of each token as transformers' `generate` makes.

Shapes: N rows, V vocabulary.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from rlhf_core.errors import InputError
from rlhf_core.models.settings import Serving
from rlhf_core.runtime.console import say_once

TRANSFORMERS_TOP_K = 50  # what `generate` samples from where a model names no `top_k`
# The other options of a `generation_config.json` that change an answer, each with the value at which it does nothing.
OTHER_OPTIONS = {
    **dict.fromkeys(["num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(
        ["min_p", "no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], 0
    ),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"]),
}


@dataclass(frozen=True)
class TokenChoice:
    """How each token of a served answer is chosen. The defaults are greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is the whole vocabulary
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, serving: Serving, config: Mapping[str, Any]) -> Self:
        """What `serving` says and, where it is silent, what transformers does with this `generation_config.json`."""
        unapplied = [name for name, neutral in OTHER_OPTIONS.items() if config.get(name) not in (None, neutral, [])]
        if unapplied:
            say_once(f"  The model's {', '.join(unapplied)} is not applied, and is left out of models trained from it.")

        def chosen(name: str, default: float) -> Any:
            return next(value for value in (getattr(serving, name), config.get(name), default) if value is not None)

        is_sampled = bool(config.get("do_sample")) if serving.temperature is None else serving.temperature > 0
        penalty = chosen("repetition_penalty", 1.0)
        if is_sampled:
            return cls(chosen("temperature", 1.0), chosen("top_p", 1.0), chosen("top_k", TRANSFORMERS_TOP_K), penalty)
        if serving.temperature is None and (serving.top_p or serving.top_k):
            raise InputError(
                "`policy.serving` has `top_p` or `top_k`, and the model decodes greedily. Give it a `temperature` too."
            )
        return cls(repetition_penalty=penalty)

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    def greedy(self) -> Self:
        """What a client gets that asks for a temperature of 0."""
        return replace(self, temperature=0.0, top_p=1.0, top_k=0)

    def as_generation_config(self) -> dict[str, Any]:
        """The options with which transformers chooses tokens so."""
        options = {"do_sample": not self.is_greedy, "repetition_penalty": self.repetition_penalty}
        if self.is_greedy:
            return options
        return options | {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}

    def adjust(self, logits: Tensor, is_seen: Tensor | None) -> Tensor:
        """The logits [N, V] from which a token is chosen. `is_seen` marks each row's prompt and its tokens so far."""
        if is_seen is not None:
            penalised = torch.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
            logits = penalised.where(is_seen, logits)
        if self.is_greedy:
            return logits
        logits = logits / self.temperature
        has_top_k = 0 < self.top_k < logits.shape[1]
        if not has_top_k and self.top_p == 1:
            return logits
        falling, order = logits.topk(self.top_k) if has_top_k else logits.sort(descending=True)
        logits = logits.masked_fill(logits < falling[:, -1:], -torch.inf)
        if self.top_p < 1:
            p = (falling - logits.logsumexp(-1, keepdim=True)).exp()
            is_past_top = p.cumsum(-1) - p >= self.top_p
            # A token that ties with the last of the top k goes as that one does.
            is_cut = is_past_top[:, -1:].expand_as(logits).scatter(1, order, is_past_top)
            logits = logits.masked_fill(is_cut, -torch.inf)
        return logits
