"""Joining two LoRA adapters into one that does what they do in turn.

Each adds scale · B·A to a weight. Their sum is one adapter of both ranks: the As one above the other, and the scaled Bs
side by side. So a policy needs only its first base, however many rounds of LoRA it has had.
"""

from pathlib import Path
from typing import Any

import torch

from rlhf_core.models.storage.adapter_folders import base_of, read_adapter, write_adapter, write_base

HIGHEST_RANK = 256  # past this, an adapter saves too little over the whole model


def can_stack(lower: Path, upper: Path) -> bool:
    """Whether both are policies' adapters, reach the same experts, and are not too large together."""
    configs = [read_adapter(folder)[0] for folder in (lower, upper)]
    return (
        all(config["task_type"] == "CAUSAL_LM" for config in configs)
        and configs[0].get("target_parameters") == configs[1].get("target_parameters")
        and sum(config["r"] for config in configs) <= HIGHEST_RANK
    )


def stack_adapters(lower: Path, upper: Path, output: Path) -> None:
    """Write into `output` the adapter of both folders, for `lower`'s base. `upper` was trained on top of `lower`."""
    adapters = [read_adapter(lower), read_adapter(upper)]
    # Each layer that either adapts, with the configuration and the weights of one that does.
    examples = {
        name.removesuffix(".lora_A.weight"): (config, weights)
        for config, weights in adapters
        for name in weights
        if name.endswith(".lora_A.weight")
    }
    stacked = {}
    for layer, (example_config, example_weights) in examples.items():
        name_a = f"{layer}.lora_A.weight"
        name_b = f"{layer}.lora_B.weight"
        example_a = example_weights[name_a]
        experts = len(example_a) // example_config["r"]  # 1 for a plain layer
        parts_a = []
        parts_b = []
        for config, weights in adapters:
            rows = experts * config["r"]
            lora_a = weights.get(name_a, torch.zeros(rows, example_a.shape[1]))
            lora_b = weights.get(name_b, torch.zeros(len(example_weights[name_b]), rows))
            # PEFT lays A out as [experts x rank, inputs], and B as [outputs, rank x experts].
            parts_a.append(lora_a.float().unflatten(0, (experts, -1)))
            parts_b.append(lora_b.float() * config["lora_alpha"] / config["r"])
        stacked[name_a] = torch.cat(parts_a, 1).flatten(0, 1).to(example_a.dtype)
        stacked[name_b] = torch.cat(parts_b, 1).to(example_a.dtype)

    write_adapter(output, _joint_config(adapters[0][0], adapters[1][0]), stacked)
    base = base_of(lower)
    assert base is not None
    write_base(output, base)


def _joint_config(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    rank = lower["r"] + upper["r"]
    targets = {*lower["target_modules"], *upper["target_modules"]}
    return upper | {"r": rank, "lora_alpha": rank, "target_modules": sorted(targets)}
