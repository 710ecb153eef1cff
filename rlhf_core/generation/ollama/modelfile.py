"""Turning an exported policy's folder into one that `ollama create` takes."""

import json
from pathlib import Path
from typing import Any

from rlhf_core.errors import InputError
from rlhf_core.generation.ollama.template import frame_of
from rlhf_core.generation.ollama.weights import write_gguf
from rlhf_core.generation.served_model import ServedModel
from rlhf_core.generation.stop_tokens import closing_token
from rlhf_core.models.storage.loading import load_config

GGUF_FILE = "model.gguf"
LONGEST_CONTEXT = 8192  # that is asked for, since Ollama sets memory aside for all of it
# The families that the converter of Ollama 0.24 takes, by how their classes' names start.
CONVERTED = "Llama Mistral Ministral3 Mixtral Gemma Phi3 Qwen2For Qwen3Next Qwen3_5 CohereFor GptOss Lfm2 Olmo3".split()


def modelfile(model: ServedModel, name: str) -> str:
    """Return all of a Modelfile but its `FROM`. Raise `InputError` if Ollama could not answer as the model does."""
    if model.sampling.stop_after:
        raise InputError(f"{name} ends its answers at `policy.stop_after`, and Ollama would cut those texts off.")
    choice = model.token_choice
    parameters: dict[str, Any] = {
        "temperature": choice.temperature,
        "top_k": choice.top_k,
        "top_p": choice.top_p,
        "repeat_penalty": choice.repetition_penalty,
        "repeat_last_n": min(model.context, LONGEST_CONTEXT),
        "num_predict": model.max_new_tokens,
        "num_ctx": min(model.context, LONGEST_CONTEXT),
    }
    lines = [f'TEMPLATE """{frame_of(model.encoder.template, name).as_go()}"""']
    lines += [f'PARAMETER stop "{text}"' for text in model.encoder.tokenizer.convert_ids_to_tokens(model.stop_tokens)]
    lines += [f"PARAMETER {key} {value}" for key, value in parameters.items() if value is not None]
    return "\n".join([*lines, ""])


def write_for_ollama(folder: Path, model: ServedModel, name: str) -> None:
    """Add a Modelfile to the model's export in `folder`, with its weights in a form that Ollama reads rightly."""
    instructions = modelfile(model, name)
    config = load_config(name, folder)
    source = f"./{GGUF_FILE}"
    if not write_gguf(folder, config, folder / GGUF_FILE, closing_token(model.encoder, set(model.stop_tokens))):
        (architecture, *_) = config.architectures or [config.model_type]
        if not architecture.startswith(tuple(CONVERTED)):
            raise InputError(f"{name} is a {architecture}, which Ollama cannot convert. `rlhf serve` serves it.")
        _spell_for_the_converter(folder)
        source = "."
    (folder / "Modelfile").write_text(f"FROM {source}\n{instructions}", encoding="utf-8")


def _spell_for_the_converter(folder: Path) -> None:
    """Ollama reads the rotation's settings by their names before transformers 5, or silently takes its own."""
    config = json.loads((folder / "config.json").read_text())
    for section in (config, config.get("text_config") or {}):
        rotation = section.get("rope_parameters") or {}
        local = rotation.get("sliding_attention", {})
        rotation = rotation.get("full_attention", rotation)
        scaling = None if rotation.get("rope_type", "default") == "default" else rotation
        older = {"rope_theta": rotation.get("rope_theta"), "rope_local_base_freq": local.get("rope_theta")}
        section.update(
            {key: value for key, value in (older | {"rope_scaling": None if local else scaling}).items() if value}
        )
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"add_bos_token": False}, indent=2))
