"""Hugging Face folders in and out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from rlhf_core.distributed.group import Group
from rlhf_core.distributed.sharding import is_slice, whole
from rlhf_core.errors import InputError, brief
from rlhf_core.models.adapters import has_adapters, merged_weights
from rlhf_core.models.source import REMOTE_CODE, ModelSource, has_own_code


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars, or its report of missing weights, which is ours to act on."""
    logging = transformers.logging
    verbosity, hook = logging.get_verbosity(), logging.set_tqdm_hook(_no_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def _no_bar(factory: Any, args: Any, options: dict[str, Any]) -> Any:
    return factory(*args, **options | {"disable": True})


@dataclass(frozen=True)
class Loaded:
    model: Any
    tokenizer: Any
    untrained: list[str]  # weights that the checkpoint lacked, now random


@quietly()
def load(kind: Any, source: ModelSource, **options: Any) -> Loaded:
    """Load in fp32, from safetensors only, and without running code that came with the model unless it is trusted."""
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
        if not trusted and has_own_code(source.folder):
            raise InputError(
                f"'{source.name}' comes with code of its own, and does not load without it. If you trust that code, "
                "set `trust_remote_code: true` in the recipe or, for a command with no recipe, `--trust-remote-code`."
            ) from error
        raise InputError(f"'{source.name}' does not load as {kind.__name__} ({brief(error)}).") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"'{source.name}' has no tokenizer files. Save its tokenizer in the same folder.")
    untrained = [*info["missing_keys"], *(mismatch[0] for mismatch in info["mismatched_keys"])]
    return Loaded(model, tokenizer, sorted(untrained))


@quietly()
def save(model: Any, tokenizer: Any, folder: Path, group: Group) -> None:
    """All processes call it, and the first writes."""
    weights = merged_weights(model) if has_adapters(model) else None
    if weights is None and any(map(is_slice, model.parameters())):
        weights = {key: whole(own) for key, own in model.state_dict().items()}
    if group.leads:
        model.save_pretrained(folder, state_dict=weights)
        tokenizer.save_pretrained(folder)


def context_length(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or 2**20
    # RoBERTa's family spends two positions on padding, and only its tokenizer says so.
    return tokenizer.model_max_length if 0 < positions - tokenizer.model_max_length <= 2 else positions
