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
from rlhf_core.kernels.experts import expert_layers, stacked_weights
from rlhf_core.kernels.products import linear_layers
from rlhf_core.models.settings import Lora
from rlhf_core.runtime.console import say_once

ADAPTER_NAME = "default"


def _adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def has_adapters(model: nn.Module) -> bool:
    return bool(_adapted_layers(model))


def add_adapters(model: nn.Module, settings: Lora, seed: int) -> None:
    """Give a frozen model trainable fp32 adapters, which do not yet change its output. Any that it has are kept."""
    from peft import LoraConfig, inject_adapter_in_model

    if not has_adapters(model):
        if expert_layers(model) and not settings.experts:
            say_once("  LoRA does not reach this model's experts. To adapt them too, set `lora.experts: true`.")
        targets = _target_layers(model, settings)
        config = LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,
            target_modules=targets,
            target_parameters=_target_experts(model) if settings.experts else None,
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear_layers(blocks_of(model))),
        )
        with torch.random.fork_rng(devices=[]):  # PEFT draws them on the CPU
            torch.default_generator.manual_seed(seed)
            inject_adapter_in_model(config, model, ADAPTER_NAME)
        # PEFT rounds them to the type that the base has at present, which must not change the result.
        for layer in _adapted_layers(model).values():
            layer.lora_A.bfloat16()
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


def _target_experts(model: nn.Module) -> list[str]:
    """The full names of the stacked weights of a mixture's experts."""
    layers = set(expert_layers(blocks_of(model)))
    if not layers:
        raise InputError("`lora.experts` is set, and this model is no mixture of experts. Remove it.")
    names = []
    for name, module in model.named_modules():
        if module in layers:
            names += [f"{name}.{weight}" for weight in stacked_weights(module)]
    return names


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


def merged_weights(model: nn.Module) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Each weight of a plain model that computes the same: its name, its value, and what an adapter adds, if any.

    An adapter adds scale · B·A. The model is left as it is. All processes go through the weights together.
    """
    adapters = {}
    for name, layer in _adapted_layers(model).items():
        weight_name = getattr(layer, "parameter_name", "weight")  # only experts' adapters name their weight
        adapters[f"{_plain_name(name)}.{weight_name}"] = layer
    for key, weight in model.state_dict(keep_vars=True).items():
        if ".lora_" in key:
            continue
        name = _plain_name(key)
        if name not in adapters:
            yield name, weight, None
            continue
        layer = adapters[name]
        lora_a = whole(layer.lora_A[ADAPTER_NAME].weight).float()
        lora_b = whole(layer.lora_B[ADAPTER_NAME].weight).float()
        yield name, weight, _product(layer, lora_a, lora_b) * layer.scaling[ADAPTER_NAME]


def _plain_name(name: str) -> str:
    return name.replace(".base_layer", "")


def _product(layer: Any, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """B·A, in the shape of the weight that it is added to."""
    if not hasattr(layer, "num_experts"):
        product = lora_b @ lora_a
        return product.T if layer.fan_in_fan_out else product  # GPT-2 stores its weights transposed
    # PEFT lays A out as [experts x rank, inputs], and B as [outputs, rank x experts].
    lora_a = lora_a.unflatten(0, (layer.num_experts, -1))
    lora_b = lora_b.unflatten(1, (-1, layer.num_experts))
    product = torch.einsum("ore,eri->eoi", lora_b, lora_a)
    return product.mT if layer.get_base_layer().is_transposed else product
