"""Loading a model and its tokenizer from a Hugging Face folder, and saving them as one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from rlhf_core.distributed.group import Group
from rlhf_core.distributed.remote_code import REMOTE_CODE
from rlhf_core.distributed.sharding import is_slice, whole
from rlhf_core.errors import InputError, brief
from rlhf_core.models.adapters import has_adapters, merged_weights
from rlhf_core.models.source import ModelSource, has_custom_code

UNLIMITED_CONTEXT = 2**20  # for a model whose configuration gives no limit


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' progress bars, and its report of missing weights, which is ours to act on."""
    logging = transformers.logging
    previous_verbosity = logging.get_verbosity()
    previous_hook = logging.set_tqdm_hook(_disabled_progress_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(previous_verbosity)
        logging.set_tqdm_hook(previous_hook)


def _disabled_progress_bar(factory: Any, args: Any, options: dict[str, Any]) -> Any:
    return factory(*args, **(options | {"disable": True}))


@dataclass(frozen=True)
class Loaded:
    """A model and its tokenizer, on the CPU."""

    model: Any
    tokenizer: Any
    untrained: list[str]  # weights that the checkpoint lacked, now random


@quietly()
def load(kind: Any, source: ModelSource, **options: Any) -> Loaded:
    """Load a model as `kind`, such as `AutoModelForCausalLM`, with its tokenizer.

    It loads in fp32, from safetensors only, and runs no code that came with the model unless that is trusted.
    """
    trusted = REMOTE_CODE.get()
    try:
        model, info = kind.from_pretrained(
            source.folder,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=trusted,
            output_loading_info=True,
            **options,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=trusted)
    except Exception as error:
        if not trusted and has_custom_code(source.folder):
            raise InputError(
                f"'{source.name}' comes with code of its own, and does not load without it. If you trust that code, "
                "set `trust_remote_code: true` in the recipe or, for a command with no recipe, `--trust-remote-code`."
            ) from error
        raise InputError(f"'{source.name}' does not load as {kind.__name__} ({brief(error)}).") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"'{source.name}' has no tokenizer files. Save its tokenizer in the same folder.")
    wrong_shape = [mismatch[0] for mismatch in info["mismatched_keys"]]
    return Loaded(model, tokenizer, untrained=sorted([*info["missing_keys"], *wrong_shape]))


@quietly()
def save(model: Any, tokenizer: Any, folder: Path, group: Group) -> None:
    """Save a plain model, with adapters merged and shards gathered. All processes call this, and the first writes."""
    weights = None  # the model's own
    if has_adapters(model):
        weights = merged_weights(model)
    elif any(map(is_slice, model.parameters())):
        weights = {key: whole(tensor) for key, tensor in model.state_dict().items()}
    if group.is_main:
        model.save_pretrained(folder, state_dict=weights)
        tokenizer.save_pretrained(folder)


def context_length(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model can read."""
    positions = getattr(model.config, "max_position_embeddings", None) or UNLIMITED_CONTEXT
    # RoBERTa's family spends two positions on padding, and only its tokenizer says so.
    if 0 < positions - tokenizer.model_max_length <= 2:
        return tokenizer.model_max_length
    return positions
