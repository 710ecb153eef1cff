"""A language model that answers prompts: text in, text out."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoModelForCausalLM

from rlhf_core.data.records import Prompt, PromptRow, as_messages
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.generation.sampler import Sample, sample
from rlhf_core.hashing import derive_seed
from rlhf_core.models.adapters import add_adapters
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.encoding import Encoder
from rlhf_core.models.loading import context_length, load, save
from rlhf_core.models.settings import Lora, Sampling
from rlhf_core.models.source import ModelSource, write_notes
from rlhf_core.models.trunk import Episode

MOST_CHARACTERS_IN_A_TOKEN = 32
# For a base model. It needs no new token, so the embeddings stay as they are.
CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content + (eos_token if message.role == 'assistant' else '') }}"
    "{{ '\\n\\n' }}{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)


@dataclass(frozen=True)
class Answer(Sample):
    text: str


class Policy:
    def __init__(
        self, model: Any, tokenizer: Any, sampling: Sampling, hardware: Hardware, *, trainable: bool = False
    ) -> None:
        hardware.place(model, trainable=trainable)
        self.model = model
        self.sampling = sampling
        self.hardware = hardware
        self.encoder = Encoder(tokenizer, sampling.format)
        self.decoder = Decoder(model, hardware, sampling.temperature)
        self.context = context = context_length(model, tokenizer)
        self._prompt_limit = min(sampling.max_prompt_tokens, context - sampling.max_new_tokens)
        if self._prompt_limit < 1:
            raise InputError(
                f"The policy reads {context} tokens, so answers of {sampling.max_new_tokens} leave no room for a "
                "prompt. Lower `optimize.max_new_tokens`."
            )

    @classmethod
    def load(
        cls,
        source: ModelSource,
        sampling: Sampling,
        hardware: Hardware,
        *,
        trainable: bool = False,
        template: bool = False,
    ) -> Self:
        """With `template`, a model that has no chat template gets one."""
        loaded = load(AutoModelForCausalLM, source)
        saved_as = loaded.model.config.architectures or [""]
        if loaded.untrained or saved_as[0].endswith(("Classification", "MaskedLM")):
            raise InputError(f"'{source.name}' is not a trained causal language model, so it cannot be a policy.")
        if template and not loaded.tokenizer.chat_template:
            if loaded.tokenizer.eos_token is None:
                raise InputError(f"'{source.name}' has no end-of-text token to end an answer with. Give it one.")
            loaded.tokenizer.chat_template = CHAT_TEMPLATE
        return cls(loaded.model, loaded.tokenizer, sampling, hardware, trainable=trainable)

    def adapt(self, settings: Lora, seed: int) -> Self:
        """Give a frozen policy adapters to train. Returns it as it was, on the same weights and so at no cost."""
        add_adapters(self.model, settings, seed)
        before = copy(self)
        before.decoder = copy(self.decoder)
        before.decoder.trunk = copy(self.decoder.trunk)
        before.decoder.trunk.without_adapters = True
        return before

    def save(self, folder: Path) -> None:
        # transformers loads sampling options without `do_sample`, but refuses to save them.
        generation = self.model.generation_config
        if any(getattr(generation, key, None) not in (None, 1) for key in ("temperature", "top_p", "top_k", "min_p")):
            generation.do_sample = True
        save(self.model, self.encoder.tokenizer, folder, self.hardware.group)
        if self.hardware.group.leads:
            write_notes(folder, "policy", self.sampling.model_dump(mode="json"))

    def answer(
        self, prompts: Sequence[Prompt], seed: int, value_head: torch.nn.Module | None = None, first: int = 0
    ) -> list[Answer]:
        """`first` numbers the first prompt, so that a list answered in parts gets the answers that it would whole."""
        distinct = list(dict.fromkeys(prompts))
        encoded = dict(zip(distinct, self.encoder.prompts(distinct, self._prompt_limit), strict=True))
        seeds = [derive_seed(seed, first + row) for row in range(len(prompts))]
        tokens = [encoded[prompt] for prompt in prompts]
        samples = sample(self.decoder, tokens, seeds, self.sampling.max_new_tokens, self.stop_tokens, value_head)
        return [Answer(**vars(drawn), text=self._text(drawn)) for drawn in samples]

    def episode(self, prompt: Prompt, response: str, limit: int | None = None) -> Episode:
        """As if the policy had written it: up to its stop token or, lacking one, cut at `limit` or the usual cap."""
        tokens, ends = self.encoder.response(prompt, response), self._end_tokens
        tokens = tokens[: next((index + 1 for index, token in enumerate(tokens) if token in ends), None)]
        if ends and not (tokens and tokens[-1] in self.stop_tokens):
            tokens += (self._closing,)
        tokens = tokens[
            : min(limit or self.sampling.max_new_tokens, self.context - min(self._prompt_limit, self.context // 4))
        ]
        return Episode(self.encoder.prompt(prompt, min(self._prompt_limit, self.context - len(tokens))), tokens)

    @cached_property
    def _closing(self) -> int:
        written = [*self.encoder.answer("Hello", "Hi", 2**20)[-2:], self.encoder.tokenizer.eos_token_id]
        return next((token for token in written if token in self._end_tokens), min(self._end_tokens))

    def windows(self, rows: Sequence[PromptRow], size: int, max_tokens: int) -> list[Episode]:
        """The rows as one plain text, in pieces. They share one token, so that each is predicted once."""
        text = "\n".join(message.content for row in rows for message in as_messages(row.prompt))
        text = text[: MOST_CHARACTERS_IN_A_TOKEN * max_tokens]
        tokens = tuple(self.encoder.tokenizer(text, verbose=False)["input_ids"][: max_tokens + 1])
        if len(tokens) < 2:
            raise InputError(
                "The text in `gold.retention` or `optimize.ptx` has fewer than two tokens. Give a longer one."
            )
        size = min(size, self.context)
        return [Episode(tokens[i : i + 1], tokens[i + 1 : i + 1 + size]) for i in range(0, len(tokens) - 1, size)]

    def fits(self, prompt: Prompt) -> bool:
        """Whether the prompt is read whole."""
        return len(self.encoder.prompt(prompt, 2**62)) <= self._prompt_limit

    def _text(self, drawn: Sample) -> str:
        response = drawn.episode.response
        ended = response[-1] in self._end_tokens
        return self.encoder.continuation(drawn.episode.prompt, response[:-1] if ended else response)

    @cached_property
    def _end_tokens(self) -> set[int]:
        """Tokenizer, config and generation config may each name different ones."""
        owners = self.encoder.tokenizer, self.model.config, self.model.generation_config
        named = [getattr(owner, "eos_token_id", None) for owner in owners]
        ends = {token for ids in named if ids is not None for token in ([ids] if isinstance(ids, int) else ids)}
        if self.encoder.format == "chat":
            # Some models, such as Gemma 2, name their end of turn only in the template.
            closing = self.encoder.answer("Hello", "Hi", 2**20)[-2:]
            added = self.encoder.tokenizer.added_tokens_decoder
            ends |= {token for token in closing if token in added and added[token].special}
        return ends

    @cached_property
    def stop_tokens(self) -> list[int]:
        stops = set(self._end_tokens)
        if self.sampling.stop_after:
            tokenizer = self.encoder.tokenizer
            pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
            for text in self.sampling.stop_after:
                found = {token for token, piece in enumerate(pieces) if text in piece}
                if not found:
                    raise InputError(f"No single token contains {text!r}. Shorten it in `policy.stop_after`.")
                stops |= found
        return sorted(stops)
