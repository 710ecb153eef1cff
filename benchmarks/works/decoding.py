"""Decoding alone: 64 tokens for each of 32 rows, after prompts of 128 tokens. The peer is llama.cpp.

Only the steps are timed. Ours also draw each token, and llama.cpp's batched benchmark does not.
"""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.generation import sampler
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model

from .turns import BUILD, OURS, SMOL, Clock, Work, forward_operations

ROWS = 32
PROMPT_TOKENS = 128
NEW_TOKENS = 64
LLAMA_CPP = BUILD / "llama.cpp"
GGUF = BUILD / "gguf"


def ours(model: str, clock: Clock) -> None:
    """Sample with the built-in generator, on a CPU, until the process is ended."""
    policy = Policy.load(find_model(model), Sampling(format="plain"), Hardware())
    drawn = torch.randint(1000, (ROWS, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
    prompts = list(map(tuple, drawn.tolist()))
    operations = forward_operations(policy.model, [(0,)] * ROWS * NEW_TOKENS, ROWS * NEW_TOKENS)
    draw = sampler.draw_shrinking

    def timed(*arguments: object) -> None:
        start = time.perf_counter()
        draw(*arguments)
        clock.on_step_end(operations=operations, seconds=time.perf_counter() - start)

    with patch.object(sampler, "draw_shrinking", timed):
        while True:  # the first token is drawn with no step
            sampler.sample(policy.decoder, prompts, range(ROWS), NEW_TOKENS + 1, stop_tokens=[])


def install() -> None:
    """Put conda-forge's llama.cpp, and its makers' package for writing GGUF files, under build/."""
    if not LLAMA_CPP.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", LLAMA_CPP, "llama.cpp=*=cpu*"], check=True)
    if not GGUF.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", GGUF, "gguf"], check=True
        )
    sys.path.append(str(GGUF))


def write_gguf(model: str, dtype: torch.dtype, path: Path) -> None:
    """Write a Llama's weights for timing alone: with no tokenizer, and its heads' rows in transformers' order."""
    import gguf

    network = AutoModelForCausalLM.from_pretrained(find_model(model).folder, dtype=torch.float32)
    config = network.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in network.named_parameters():
        kind = gguf.GGMLQuantizationType["BF16" if dtype == torch.bfloat16 and weight.ndim == 2 else "F32"]
        stored = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(flash_attention: str, model: str, clock: Clock) -> None:
    """Run `llama-batched-bench` until the process is ended. Its cache has its default type, which is 16 bits."""
    install()
    with TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        write_gguf(model, Hardware().dtype, path)
        sizes = {
            "-npl": ROWS,
            "-npp": PROMPT_TOKENS,
            "-ntg": NEW_TOKENS,
            "-c": ROWS * 256,
            "-t": torch.get_num_threads(),
        }
        command = [
            LLAMA_CPP / "bin/llama-batched-bench",
            "-m",
            path,
            "-fa",
            flash_attention,
            "--output-format",
            "jsonl",
        ]
        command += [str(part) for option in sizes.items() for part in option]
        clock.on_step_end()  # each run warms itself up
        while True:
            output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            clock.on_step_end(seconds=json.loads(output[output.index("{") :])["t_tg"])


WORK = Work(
    SMOL,
    {
        "llama.cpp": partial(llama_cpp, "off"),
        "llama.cpp, flash attention": partial(llama_cpp, "on"),
        OURS: ours,
    },
)
