"""Writing a model as a GGUF file, for the families that Ollama's own converter gets wrong or refuses.

It does not know how SmolLM splits text, and would read `I'm` as three tokens. Nor does it take Qwen 3's dense models.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors import safe_open
from torch import Tensor

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
_QWEN_SPLIT = r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"  # within its pattern


def write_gguf(folder: Path, config: Any, path: Path, stop_token: int) -> bool:
    """Write the model that is in `folder`, without rounding it. For other families, only return False."""
    tokenizer_file = folder / "tokenizer.json"
    tokenizer = json.loads(tokenizer_file.read_text(encoding="utf-8")) if tokenizer_file.exists() else {}
    splitter = _splitter(tokenizer)
    if splitter is None or not _is_plain(config):
        return False
    writer = gguf.GGUFWriter(path, config.model_type, use_temp_file=True)
    _add_sizes(writer, config)
    _add_vocabulary(writer, tokenizer, config.vocab_size)
    writer.add_tokenizer_pre(splitter)
    writer.add_add_bos_token(False)  # the template writes any that there is
    writer.add_eos_token_id(stop_token)
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118 (it is no dictionary)
                their_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
                _add_tensor(writer, str(their_name), _in_their_order(name, weights.get_tensor(name), config))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return True


def _splitter(tokenizer: dict[str, Any]) -> str | None:
    """llama.cpp's name for how a tokenizer splits text into words."""
    splitter = tokenizer.get("pre_tokenizer") or {}
    if splitter.get("type") == "ByteLevel" and splitter["use_regex"] and not splitter["add_prefix_space"]:
        return "gpt-2"  # as transformers 5 saves SmolLM2's
    steps = splitter.get("pretokenizers", [])
    kinds = [step["type"] for step in steps]
    if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
        return "smollm"
    return "qwen2" if kinds == ["Split", "ByteLevel"] and _QWEN_SPLIT in steps[0]["pattern"].get("Regex", "") else None


def _is_plain(config: Any) -> bool:
    if config.model_type not in ARCHITECTURES or getattr(config, "sliding_window", None):
        return False
    return config.rope_parameters["rope_type"] == "default" and config.hidden_act == "silu"


def _add_sizes(writer: gguf.GGUFWriter, config: Any) -> None:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_file_type(
        gguf.LlamaFileType.MOSTLY_BF16 if config.dtype == torch.bfloat16 else gguf.LlamaFileType.ALL_F32
    )


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], size: int) -> None:
    tokens = [(f"[PAD{number}]", gguf.TokenType.UNUSED) for number in range(size)]
    for text, number in tokenizer["model"]["vocab"].items():
        tokens[number] = (text, gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = (
            added["content"],
            gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED,
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )


def _in_their_order(name: str, tensor: Tensor, config: Any) -> Tensor:
    """For Llama, llama.cpp rotates neighbouring features of a head, where transformers pairs its two halves."""
    if config.model_type != "llama" or not (".q_proj." in name or ".k_proj." in name):
        return tensor
    heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
    return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _add_tensor(writer: gguf.GGUFWriter, name: str, tensor: Tensor) -> None:
    if tensor.dtype == torch.bfloat16 and tensor.dim() > 1:
        writer.add_tensor(name, tensor.contiguous().view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, tensor.float().numpy())
