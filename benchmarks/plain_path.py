"""Sampling 16 rows from the families that cannot be packed: in one padded batch, and row by row.

    python benchmarks/plain_path.py

The models are random, with 8 layers of width 768 and a vocabulary of 32,000. Each time is the median of three.
"""

import statistics
import time
from typing import Any

import torch
import transformers as hf

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.generation.sampler import sample
from rlhf_core.models.decoder import Decoder

ROWS = 16
NEW_TOKENS = 32
SIZES: dict[str, Any] = {
    "vocab_size": 32_000,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}
CONFIGS = [
    hf.Qwen3_5TextConfig(**SIZES, head_dim=64, linear_num_key_heads=6, linear_num_value_heads=6),
    hf.Lfm2Config(**SIZES, layer_types=["conv", "conv", "conv", "full_attention"] * 2),
    hf.GptOssConfig(**SIZES | {"intermediate_size": 768}, num_local_experts=8, num_experts_per_tok=2),
]


def seconds_to_sample(decoder: Decoder) -> float:
    """16 different prompts of 16 to 31 tokens, each answered to the cap."""
    prompts = [tuple(range(100 * row, 100 * row + 16 + row)) for row in range(ROWS)]
    start = time.perf_counter()
    sample(decoder, prompts, range(ROWS), NEW_TOKENS, stop_tokens=[])
    return time.perf_counter() - start


def main() -> None:
    hardware = Hardware()
    print(hardware)
    for config in CONFIGS:
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(config)
        hardware.place(model, trainable=False)
        batched = Decoder(model, hardware)
        row_by_row = Decoder(model, hardware)
        row_by_row.decodes_padded = False
        seconds_to_sample(batched)  # a first call sets libraries up
        turns = [(seconds_to_sample(batched), seconds_to_sample(row_by_row)) for _ in range(3)]
        together, alone = map(statistics.median, zip(*turns, strict=True))
        print(f"{config.model_type}: {together:.2f} s batched, {alone:.2f} s row by row: {alone / together:.1f} times")


if __name__ == "__main__":
    main()
