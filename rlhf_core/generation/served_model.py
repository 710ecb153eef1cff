"""What another server must be told, so that it answers as a policy did in its test. No weights are loaded."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Self

from transformers import GenerationConfig

from rlhf_core.errors import InputError
from rlhf_core.generation.policy import encoder_for
from rlhf_core.generation.serving import TokenChoice
from rlhf_core.generation.stop_tokens import end_tokens, tokens_containing
from rlhf_core.models.encoding import Encoder
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.loading import context_length, load_config, load_tokenizer
from rlhf_core.models.storage.source import ModelSource


@dataclass(frozen=True)
class ServedModel:
    """A chat model's folder, with how it reads a conversation, chooses its tokens and ends a reply."""

    folder: Path
    sampling: Sampling
    encoder: Encoder
    token_choice: TokenChoice
    max_new_tokens: int | None
    stop_tokens: list[int]
    context: int

    @classmethod
    def of(cls, source: ModelSource, sampling: Sampling) -> Self:
        """Raise `InputError` for a model that only continues text."""
        encoder = encoder_for(load_tokenizer(source), sampling)
        if encoder.format != "chat":
            raise InputError(
                f"{source.name} continues plain text and uses no chat template, so it cannot answer conversations. "
                "`rlhf generate` runs it, and `rlhf export` writes it for transformers."
            )
        config = load_config(source.name, source.folder)
        has_options = (source.folder / "generation_config.json").exists()
        options = GenerationConfig.from_pretrained(source.folder) if has_options else GenerationConfig()
        stops = end_tokens(SimpleNamespace(config=config, generation_config=options), encoder)
        return cls(
            folder=source.folder,
            sampling=sampling,
            encoder=encoder,
            token_choice=TokenChoice.of(sampling.serving, options.to_dict()),
            max_new_tokens=sampling.serving.max_new_tokens or options.max_new_tokens,
            stop_tokens=sorted(stops | tokens_containing(encoder.tokenizer, sampling.stop_after)),
            context=context_length(config, encoder.tokenizer),
        )
