"""LoRA (Hu et al. 2021) through PEFT, added in place, so that the model keeps its class and its fast path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf_core.distributed.sharding import whole
from rlhf_core.errors import InputError
from rlhf_core.kernels.blocks import blocks_of
from rlhf_core.kernels.products import linear_layers
from rlhf_core.models.settings import Lora

ADAPTER_NAME = "default"


def _adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def has_adapters(model: nn.Module) -> bool:
    return bool(_adapted_layers(model))


def add_adapters(model: nn.Module, settings: Lora, seed: int) -> None:
    """Give a frozen model trainable fp32 adapters, which do not yet change its output. Any that it has are kept."""
    from peft import LoraConfig, inject_adapter_in_model

    if not has_adapters(model):
        targets = _target_layers(model, settings)
        config = LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,
            target_modules=targets,
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear_layers(blocks_of(model))),
        )
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            inject_adapter_in_model(config, model, ADAPTER_NAME)
    model.eval()
    for layer in _adapted_layers(model).values():
        layer.lora_A.float().requires_grad_(True)
        layer.lora_B.float().requires_grad_(True)


def _target_layers(model: nn.Module, settings: Lora) -> list[str]:
    """The full names of the layers to adapt: the blocks' linear layers, or those of them that `targets` names."""
    candidates = set(linear_layers(blocks_of(model)))
    short_names = {name: name.rpartition(".")[2] for name, module in model.named_modules() if module in candidates}
    known = sorted(set(short_names.values()))
    for target in settings.targets:
        if target not in known:
            raise InputError(f"`lora.targets` names '{target}'. This model's layers are {', '.join(known)}.")
    wanted = settings.targets or known
    return [name for name, short_name in short_names.items() if short_name in wanted]


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Make the model compute as it would without its adapters, inside the block.

    Their scale is set to 0, since PEFT's own switch would also change which of them are trained.
    """
    layers = _adapted_layers(model).values()
    try:
        for layer in layers:
            layer.set_scale(ADAPTER_NAME, 0)
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER_NAME, 1)


@torch.no_grad()
def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """The fp32 state dict of a plain model that computes the same: W + scale · B·A for each adapted layer.

    The model itself is left as it is, to go on training.
    """
    state = {key.replace(".base_layer.", "."): whole(tensor) for key, tensor in model.state_dict().items()}
    merged = {key: tensor for key, tensor in state.items() if ".lora_" not in key}
    for name, layer in _adapted_layers(model).items():
        lora_a = state[f"{name}.lora_A.{ADAPTER_NAME}.weight"]
        lora_b = state[f"{name}.lora_B.{ADAPTER_NAME}.weight"]
        delta = lora_b @ lora_a * layer.scaling[ADAPTER_NAME]
        if layer.fan_in_fan_out:  # GPT-2 stores its weights transposed
            delta = delta.T
        merged[f"{name}.weight"] = (state[f"{name}.weight"].float() + delta).cpu()
    return {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in merged.items()}
