"""The policy: a language model with its text format, its generator and its stop tokens."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from torch import nn
from transformers import GenerationConfig

from rlhf_core.data.records import Prompt, PromptRow, as_messages, followed_by
from rlhf_core.data.transcripts import Answer, as_transcript
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.generation.generator import GenerationRequest, Generator, load_generator
from rlhf_core.generation.sampler import BuiltInGenerator
from rlhf_core.generation.samples import Sample, draw_samples
from rlhf_core.generation.serving import TokenChoice
from rlhf_core.generation.stop_tokens import closing_token, end_tokens, forget_stop_after, tokens_containing
from rlhf_core.kernels.histories import Histories
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.adapters import add_adapters, has_adapters
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.encoding import Encoder, Exchange
from rlhf_core.models.quantising import quantise_blocks
from rlhf_core.models.settings import Lora, Sampling, StoredType
from rlhf_core.models.storage.adapter_folders import save_adapter
from rlhf_core.models.storage.classes import policy_class
from rlhf_core.models.storage.loading import context_length, load
from rlhf_core.models.storage.saving import save_weights, type_to_store
from rlhf_core.models.storage.source import ModelSource, read_notes, write_notes
from rlhf_core.runtime.console import say_once

MOST_CHARACTERS_IN_A_TOKEN = 32
# For a base model that has no template. It needs no new token, so the embeddings stay as they are.
CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content + (eos_token if message.role == 'assistant' else '') }}"
    "{{ '\\n\\n' }}{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
SLOWER_PATHS = {
    "plain": "It runs on the plain one, in padded batches.",
    "row by row": "Nor does it give the same results in a batch, so it runs one row at a time, which is much slower.",
}


def encoder_for(tokenizer: Any, sampling: Sampling) -> Encoder:
    """The encoder with which a policy that samples so reads its prompts."""
    encoder = Encoder(tokenizer, sampling.format, sampling.chat_template_kwargs, fold_system=sampling.fold_system)
    if sampling.system and encoder.format != "chat":
        raise InputError("`policy.system` is kept in the chat template, and this policy uses none. Remove it.")
    if sampling.system is not None and encoder.format == "chat":
        encoder.template.set_default_system(sampling.system)
    return encoder


def stored_sampling(source: ModelSource) -> Sampling:
    """How a model read and wrote in training. How it is served is in its `generation_config.json`."""
    return Sampling(**read_notes(source.folder, "policy"))


def _in_whole_batch(on_stop: Callable[[int, Tokens], None], rows: Sequence[int], row: int, response: Tokens) -> None:
    on_stop(rows[row], response)


class Policy:
    """A causal language model on the device, with its text format and sampling settings.

    `encoder` turns text into tokens, `generator` samples responses, and `decoder` scores them.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        sampling: Sampling,
        hardware: Hardware,
        *,
        trainable: bool = False,
        defer: bool = False,
    ) -> None:
        hardware.place(model, trainable=trainable, defer=defer)
        self.model = model
        self.sampling = sampling
        self.hardware = hardware
        self.encoder = encoder_for(tokenizer, sampling)
        self.decoder = Decoder(model, hardware, sampling.temperature)
        self.context = context_length(model.config, tokenizer)
        self.token_choice = TokenChoice.of(sampling.serving, model.generation_config.to_dict())
        self.serving_limit: int | None = sampling.serving.max_new_tokens or model.generation_config.max_new_tokens
        self.processor_files: dict[str, bytes] = {}  # of a multimodal model; they are saved with it
        self.base = ""  # the identity of the model that it was loaded from
        self.edit_prompt: Callable[[Prompt], Prompt] = lambda prompt: prompt  # such as giving it another system prompt
        self.generator_name = hardware.settings.generator
        self._generator: Generator | None = None
        self._version = 0

    @classmethod
    def load(
        cls,
        source: ModelSource,
        sampling: Sampling,
        hardware: Hardware,
        *,
        trainable: bool = False,
        template: bool = False,
        defer: bool = False,
    ) -> Self:
        """Load a trained causal language model. With `template`, one that has no chat template gets one.

        With `defer`, its large weights are not read, and it cannot run until `adapt` has quantised them.
        """
        loaded = load(policy_class, source)
        saved_classes = loaded.model.config.architectures or [""]
        if loaded.untrained or saved_classes[0].endswith(("Classification", "MaskedLM")):
            raise InputError(f"'{source.name}' is not a trained causal language model, so it cannot be a policy.")
        if template and not loaded.tokenizer.chat_template:
            if loaded.tokenizer.eos_token is None:
                raise InputError(f"'{source.name}' has no end-of-text token to end an answer with. Give it one.")
            loaded.tokenizer.chat_template = CHAT_TEMPLATE
        forget_stop_after(loaded.model, loaded.tokenizer, read_notes(source.folder, "policy").get("stop_after", ()))
        policy = cls(loaded.model, loaded.tokenizer, sampling, hardware, trainable=trainable, defer=defer)
        policy.processor_files = loaded.processor_files
        policy.base = source.identity
        if policy.decoder.path != "fast":
            model_type = loaded.model.config.model_type
            say_once(f"  A {model_type} model cannot take the fast path. {SLOWER_PATHS[policy.decoder.path]}")
        return policy

    def adapt(self, settings: Lora, seed: int) -> Self:
        """Give this frozen policy LoRA adapters to train, and return the policy as it was without them.

        The two share their weights, so the returned one takes no memory.
        """
        add_adapters(self.model, settings, seed)
        if settings.quantize:
            quantise_blocks(self.model, self.hardware.precision)
        original = copy(self)
        original.decoder = self.decoder.without_adapters()
        original._generator = None  # it needs one for its own decoder
        original._version = 0
        return original

    def save(self, folder: Path, stored_type: StoredType = "base", *, merge: bool = True) -> None:
        """Save a folder that plain transformers loads, with the sampling settings. All processes call this together.

        Without `merge`, a policy that has LoRA adapters saves them in place of its weights.
        """
        self.model.generation_config = self._generation_config()
        group = self.hardware.group
        dtype = type_to_store(self.model, stored_type)
        if has_adapters(self.model) and not merge:
            save_adapter(self.model, self.base, folder, group, dtype)
        else:
            save_weights(self.model, folder, group, dtype, computed_in=self.hardware.dtype)
        if group.is_main:
            self.encoder.tokenizer.save_pretrained(folder)
            for name, content in self.processor_files.items():
                (folder / name).write_bytes(content)
            write_notes(folder, "policy", self.sampling.model_dump(mode="json", exclude={"serving"}))

    def _generation_config(self) -> GenerationConfig:
        """The options with which plain transformers writes the answers that are tested, and no others."""
        config = self.model.generation_config
        return GenerationConfig(
            bos_token_id=config.bos_token_id,
            pad_token_id=config.pad_token_id,
            eos_token_id=sorted(self.stop_tokens, key=lambda token: token not in self._end_tokens) or None,
            max_new_tokens=self.serving_limit,
            **self.token_choice.as_generation_config(),
        )

    @property
    def generator(self) -> Generator:
        """The one that `hardware.generator` names. It is created on first use, since a reference may never sample."""
        if self._generator is None:
            generator = load_generator(self.generator_name, self.decoder)
            generator.check_tokenizer(self.encoder.tokenizer)
            if self._version:
                generator.update_weights(self._version)
            self._generator = generator
        return self._generator

    def weights_changed(self, version: int) -> None:
        """Have the generator take the model's present weights. Later answers carry `version` as `policy_version`.

        All processes call this together, after training or a restored checkpoint has changed the weights.
        """
        self._version = version
        if self._generator is not None:
            self._generator.update_weights(version)

    def as_seen(self, prompt: Prompt) -> Prompt:
        """The prompt as the policy reads it: whole, unless `max_prompt_tokens` asks for old turns to be cut."""
        return self.encoder.shortened(prompt, self.sampling.max_prompt_tokens)

    def encode(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        """Each prompt as the tokens after which the policy answers."""
        distinct = list(dict.fromkeys(prompts))
        read = [self.edit_prompt(self.as_seen(prompt)) for prompt in distinct]
        tokens_of = dict(zip(distinct, self.encoder.prompts(read), strict=True))
        return [tokens_of[prompt] for prompt in prompts]

    def encode_after(self, turn: Exchange, messages: Prompt) -> Tokens:
        """The tokens after which the policy next answers in a conversation whose last reply was `turn`.

        There are none if the conversation has filled the context.
        """
        if len(as_messages(messages)[-1].content) > MOST_CHARACTERS_IN_A_TOKEN * self.context:
            return ()  # tokenising a huge result would take long
        tokens = self.encoder.carried_on(turn.prompt + turn.response, self.encode([messages])[0])
        return tokens if len(tokens) < self.context else ()

    def room_after(self, prompts: Sequence[Prompt]) -> list[int]:
        """How many tokens of the context each prompt leaves for an answer."""
        return [self.context - len(tokens) for tokens in self.encode(prompts)]

    def sample(
        self,
        prompts: Sequence[Tokens],
        seeds: Sequence[int],
        max_new_tokens: int,
        value_head: nn.Module | None = None,
        served: TokenChoice | None = None,
        histories: Histories | None = None,
        on_stop: Callable[[int, Tokens], None] | None = None,
    ) -> list[Sample]:
        """Have the generator write one response to each encoded prompt, each from its own seed.

        A response ends at a stop token, after `max_new_tokens`, or where the context does. `GenerationRequest`
        explains the other arguments.
        """
        rows_by_cap: dict[int, list[int]] = {}
        for row, prompt in enumerate(prompts):
            if len(prompt) >= self.context:
                raise InputError(
                    f"A prompt has {len(prompt):,} tokens, and the model reads {self.context:,}. Shorten it."
                )
            rows_by_cap.setdefault(min(max_new_tokens, self.context - len(prompt)), []).append(row)

        generator = self.generator
        if served and not generator.can_serve(served):
            generator = BuiltInGenerator(self.decoder)
        samples: dict[int, Sample] = {}
        for cap, rows in rows_by_cap.items():
            request = GenerationRequest(
                [prompts[row] for row in rows],
                [seeds[row] for row in rows],
                cap,
                self.stop_tokens,
                value_head,
                served,
                histories,
            )
            if on_stop and self.hardware.group.size == 1:  # with more, a process sees only its share stop
                request = replace(request, on_stop=partial(_in_whole_batch, on_stop, rows))
            samples.update(zip(rows, draw_samples(generator, self.decoder, request), strict=True))
        return [samples[row] for row in range(len(prompts))]

    def exchange(self, prompt: Prompt, response: str, limit: int | None = None) -> Exchange:
        """Encode a given response as if the policy had written it, ending in a stop token.

        Only with a `limit` is a response cut, and it then has no stop token. The result need not fit: see `can_read`.
        """
        prompt = self.as_seen(prompt)
        tokens = self._ending_in_a_stop_token(self.encoder.response(prompt, response))
        return Exchange(self.encoder.prompts([prompt])[0], tokens[:limit])

    def conversation(self, prompt: Prompt, answer: Answer) -> Exchange:
        """As `exchange`, of every turn that the assistant takes in a stored answer."""
        transcript = as_transcript(answer)
        replies = [place for place, message in enumerate(transcript.lead_up) if message.role == "assistant"]
        turns = [
            self.exchange(followed_by(prompt, transcript.lead_up[:at]), transcript.lead_up[at].content)
            for at in replies
        ]
        return Exchange.of_turns([*turns, self.exchange(followed_by(prompt, transcript.lead_up), transcript.text)])

    def can_read(self, *exchanges: Exchange) -> bool:
        """Whether each of these fits the context whole."""
        return all(len(turn.prompt) + len(turn.response) <= self.context for one in exchanges for turn in one.turns)

    def _ending_in_a_stop_token(self, tokens: Tokens) -> Tokens:
        """Cut a response after its first end token, or add one if it does not stop."""
        for index, token in enumerate(tokens):
            if token in self._end_tokens:
                tokens = tokens[: index + 1]
                break
        stops = bool(tokens) and tokens[-1] in self.stop_tokens
        if self._end_tokens and not stops:
            tokens += (self.closing_token,)
        return tokens

    def windows(self, rows: Sequence[PromptRow], size: int, max_tokens: int) -> list[Exchange]:
        """Join the rows into one plain text, and cut its first `max_tokens` into exchanges of `size` tokens.

        Each exchange's prompt is the one token before it, so that every token is predicted once.
        """
        text = "\n".join(message.content for row in rows for message in as_messages(row.prompt))
        text = text[: MOST_CHARACTERS_IN_A_TOKEN * max_tokens]
        tokens = tuple(self.encoder.tokenizer(text, verbose=False)["input_ids"][: max_tokens + 1])
        if len(tokens) < 2:
            raise InputError(
                "The text in `gold.retention` or `optimize.ptx` has fewer than two tokens. Give a longer one."
            )
        size = min(size, self.context)
        starts = range(1, len(tokens), size)
        return [Exchange(prompt=(tokens[start - 1],), response=tokens[start : start + size]) for start in starts]

    @property
    def answers_end(self) -> bool:
        """Whether answers have a natural end. A plain continuation has none, unless `stop_after` gives it one."""
        return self.encoder.format == "chat" or bool(self.sampling.stop_after)

    def response_text(self, exchange: Exchange) -> str:
        """The response without its end token. A token that stopped it through `stop_after` is text, and stays."""
        response = exchange.response
        if response[-1] in self._end_tokens:
            response = response[:-1]
        return self.encoder.continuation(exchange.prompt, response)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The tokens that end an answer: the model's end tokens, and those that `stop_after` asks for."""
        return sorted(self._end_tokens | tokens_containing(self.encoder.tokenizer, self.sampling.stop_after))

    @cached_property
    def _end_tokens(self) -> set[int]:
        return end_tokens(self.model, self.encoder)

    @cached_property
    def closing_token(self) -> int:
        return closing_token(self.encoder, self._end_tokens)
