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
from rlhf_core.models.settings import Lora

NAME = "default"


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def has_adapters(model: nn.Module) -> bool:
    return bool(_adapted(model))


def add_adapters(model: nn.Module, settings: Lora, seed: int) -> None:
    """To a frozen model, whose output they do not yet change. Any that it already has are kept."""
    from peft import LoraConfig, inject_adapter_in_model

    if not has_adapters(model):
        inside = set(blocks_of(model).modules())
        layers = {
            name: own for name, own in model.named_modules() if own in inside and type(own) in (nn.Linear, Conv1D)
        }
        known = sorted({name.rpartition(".")[2] for name in layers})
        if unknown := [name for name in settings.targets if name not in known]:
            raise InputError(f"`lora.targets` names '{unknown[0]}'. This model's layers are {', '.join(known)}.")
        config = LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,
            target_modules=[name for name in layers if name.rpartition(".")[2] in (settings.targets or known)],
            fan_in_fan_out=any(isinstance(own, Conv1D) for own in layers.values()),
        )
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            inject_adapter_in_model(config, model, NAME)
    for layer in _adapted(model.eval()).values():
        for part in (layer.lora_A, layer.lora_B):
            part.float().requires_grad_(True)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """By their scale: PEFT's own switch would also change which of them are trained."""
    layers = _adapted(model).values()
    try:
        for layer in layers:
            layer.set_scale(NAME, 0)
        yield
    finally:
        for layer in layers:
            layer.set_scale(NAME, 1)


@torch.no_grad()
def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """Those of the plain model that computes the same. The model itself is left as it is, to go on training."""
    own = {key.replace(".base_layer.", "."): whole(tensor) for key, tensor in model.state_dict().items()}
    weights = {key: tensor for key, tensor in own.items() if ".lora_" not in key}
    for name, layer in _adapted(model).items():
        delta = own[f"{name}.lora_B.{NAME}.weight"] @ own[f"{name}.lora_A.{NAME}.weight"] * layer.scaling[NAME]
        weights[f"{name}.weight"] = (own[f"{name}.weight"].float() + (delta.T if layer.fan_in_fan_out else delta)).cpu()
    return {key: each.float() if each.is_floating_point() else each for key, each in weights.items()}
