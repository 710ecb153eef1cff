"""Loading a model and its tokenizer from a Hugging Face folder."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from rlhf_core.distributed.settings import REMOTE_CODE
from rlhf_core.errors import InputError, brief
from rlhf_core.models.storage.classes import ClassChoice
from rlhf_core.models.storage.files import PROCESSORS, has_custom_code, model_files
from rlhf_core.models.storage.source import ModelSource

UNLIMITED_CONTEXT = 2**20  # for a model whose configuration gives no limit
PROCESSOR_TEMPLATE = "chat_template.json"
FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}  # by their names in safetensors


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
    processor_files: dict[str, bytes] = field(default_factory=dict)  # with which a multimodal model reads its images


@quietly()
def load(choose_class: ClassChoice, source: ModelSource, **options: Any) -> Loaded:
    """Load a model, as the class that `choose_class` gives for its configuration, with its tokenizer.

    It loads from safetensors only, and runs no code that came with the model unless that is trusted. The weights keep
    the type of their files, so transformers maps them into memory and reads none.
    """
    config = load_config(source.name, source.folder)
    kind = choose_class(config)
    with _naming_failures(source.name, source.folder, f"does not load as {kind.__name__}"):
        model, info = kind.from_pretrained(
            source.folder,
            dtype=_stored_type(source.folder),
            use_safetensors=True,
            trust_remote_code=REMOTE_CODE.get(),
            output_loading_info=True,
            **_dequantising_options(config),
            **options,
        )
    for module in model.modules():
        if hasattr(module, "scalar_embed_scale"):  # Gemma's, which transformers has rounded to the weights' type
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    wrong_shape = [mismatch[0] for mismatch in info["mismatched_keys"]]
    processor_paths = [path for path in model_files(source.folder) if path.name in (*PROCESSORS, PROCESSOR_TEMPLATE)]
    return Loaded(
        model=model,
        tokenizer=load_tokenizer(source),
        untrained=sorted([*info["missing_keys"], *wrong_shape]),
        processor_files={path.name: path.read_bytes() for path in processor_paths},
    )


def _stored_type(folder: Path) -> torch.dtype:
    """The floating-point type of most of the weights in a model's files. Its configuration may say otherwise."""
    counts: Counter[str] = Counter()
    for path in [path for path in model_files(folder) if path.suffix == ".safetensors" and path.parent == folder]:
        with safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return FLOAT_TYPES[max(FLOAT_TYPES, key=counts.__getitem__)]


@quietly()
def load_config(name: str, folder: Path) -> Any:
    """Load the configuration of the model called `name`. Raises InputError if its weights are quantised for good."""
    with _naming_failures(name, folder, "has a configuration that does not load"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=REMOTE_CODE.get())
    method = _quantisation_of(config)
    if method and not _dequantising_options(config):
        raise InputError(
            f"'{name}' is quantised ({method}), and training needs weights in floating point. Give the model that "
            "it was made from. To save memory, use `lora`."
        )
    return config


@quietly()
def load_tokenizer(source: ModelSource) -> Any:
    """Load a model's tokenizer. A multimodal model may keep its chat template with its processor."""
    with _naming_failures(source.name, source.folder, "has a tokenizer that does not load"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=REMOTE_CODE.get())
        processor_template = source.folder / PROCESSOR_TEMPLATE
        if not tokenizer.chat_template and processor_template.is_file():
            tokenizer.chat_template = json.loads(processor_template.read_bytes())["chat_template"]
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"'{source.name}' has no tokenizer files. Save its tokenizer in the same folder.")
    return tokenizer


@contextmanager
def _naming_failures(name: str, folder: Path, problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not REMOTE_CODE.get() and has_custom_code(folder):
            raise InputError(
                f"'{name}' comes with code of its own, and does not load without it. If you trust that code, "
                "set `trust_remote_code: true` in the recipe or, for a command with no recipe, `--trust-remote-code`."
            ) from error
        raise InputError(f"'{name}' {problem} ({brief(error)}).") from error


def _quantisation_of(config: Any) -> str | None:
    """The name of the method by which the stored weights are quantised, if they are."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    return str(settings.get("quant_method") or "by a method that it does not name")


def _dequantising_options(config: Any) -> dict[str, Any]:
    """The options that turn the weights back into floating point. gpt-oss is published only in MXFP4."""
    if _quantisation_of(config) == "mxfp4":
        return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    return {}


def context_length(config: Any, tokenizer: Any) -> int:
    """The most tokens that a model with this configuration can read."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or UNLIMITED_CONTEXT
    # RoBERTa's family spends two positions on padding, and only its tokenizer says so.
    if 0 < positions - tokenizer.model_max_length <= 2:
        return tokenizer.model_max_length
    return positions
