"""The sizes of a model, read from its configuration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from rlhf_core.distributed.settings import REMOTE_CODE
from rlhf_core.errors import InputError, brief
from rlhf_core.kernels.blocks import blocks_of, count_parameters, text_layers
from rlhf_core.kernels.experts import expert_layers, stacked_weights
from rlhf_core.kernels.norms import FUSABLE_MODEL_TYPES
from rlhf_core.models.settings import Lora
from rlhf_core.models.storage.classes import classifier_class, policy_class
from rlhf_core.models.storage.loading import load_config, quietly
from rlhf_core.models.trunk import VERIFIED, VERIFIED_PADDED

DEFAULT_ROUTED_EXPERTS = 8  # for a configuration that does not say


@dataclass(frozen=True)
class Shape:
    """The sizes of a model that decide its memory and its speed."""

    parameters: int
    in_blocks: int  # parameters in the transformer blocks, which leaves out the embeddings and the output layer
    layers: int
    width: int  # the hidden size
    layer_widths: int  # inputs and outputs of one block's projections, added up
    cache_width: int  # of one layer's keys and values together
    vocabulary: int
    context: int  # the most tokens that it reads
    stored_bytes: int  # of one weight in its files
    in_experts: int  # those of `in_blocks` that are a mixture's experts
    expert_widths: int  # inputs and outputs of every expert's projections in all the blocks, added up
    routed_widths: int  # the same for one block, and only the experts that one token passes through
    is_verified: bool  # whether its family is one of those that are tested
    is_packed: bool  # whether its family is known to take the fast path, which reads a shared prompt once
    has_fused_mlp: bool  # on a CPU
    plain_embeddings: bool  # whether they can stay in bf16 in a frozen model

    @property
    def outside_blocks(self) -> int:
        return self.parameters - self.in_blocks

    def adapter_parameters(self, lora: Lora) -> int:
        """The size of LoRA's adapters on every projection, and so at least that on `lora.targets`."""
        return lora.rank * (self.layer_widths * self.layers + (self.expert_widths if lora.experts else 0))


@quietly()
def shape_of(name: str, folder: Path, *, policy: bool = False) -> Shape:
    """The shape of the model whose configuration is in `folder`: as a language model if `policy`, else a classifier."""
    config = load_config(name, folder)
    stored_bytes = (config.dtype or torch.float32).itemsize
    auto_class = policy_class(config) if policy else classifier_class(config)
    try:
        with torch.device("meta"):  # which allocates no weights
            model = auto_class.from_config(config, trust_remote_code=REMOTE_CODE.get())
    except Exception as error:
        raise InputError(f"'{name}' does not load as {auto_class.__name__} ({brief(error)}).") from error

    text_config = config.get_text_config()
    blocks = blocks_of(model)
    projections = [module for module in blocks[0].modules() if type(module) in (torch.nn.Linear, Conv1D)]
    width = text_layers(model).get_input_embeddings().embedding_dim
    # Where sizes differ between layers, as Gemma 4's do, the first layer stands for all.
    first_layer = text_config.per_layer_config[0] if getattr(text_config, "is_heterogeneous", False) else text_config
    heads = getattr(first_layer, "num_attention_heads", 1)
    key_value_heads = _setting(first_layer, "num_key_value_heads", heads)
    head_width = _setting(first_layer, "head_dim", width // heads)
    stacks = [experts.get_parameter(name) for experts in expert_layers(blocks) for name in stacked_weights(experts)]
    one_expert_widths = sum(sum(stack.shape[1:]) for stack in stacks) // len(blocks)
    return Shape(
        parameters=count_parameters(model),
        in_blocks=count_parameters(blocks),
        layers=len(blocks),
        width=width,
        layer_widths=sum(sum(projection.get_parameter("weight").shape) for projection in projections),
        cache_width=2 * key_value_heads * head_width,
        vocabulary=text_config.vocab_size,
        context=_setting(text_config, "max_position_embeddings", 2**20),
        stored_bytes=stored_bytes,
        in_experts=sum(stack.numel() for stack in stacks),
        expert_widths=sum(len(stack) * sum(stack.shape[1:]) for stack in stacks),
        routed_widths=one_expert_widths * _setting(text_config, "num_experts_per_tok", DEFAULT_ROUTED_EXPERTS),
        is_verified=text_config.model_type in VERIFIED | VERIFIED_PADDED,
        is_packed=text_config.model_type in VERIFIED,
        has_fused_mlp=text_config.model_type in FUSABLE_MODEL_TYPES,
        plain_embeddings=type(text_layers(model).get_input_embeddings()) is torch.nn.Embedding,
    )


def _setting(config: Any, name: str, default: int) -> int:
    """A value of a model's configuration, or `default` where it is missing or None."""
    return getattr(config, name, None) or default


@dataclass(frozen=True)
class RoundModels:
    """Each list holds the local models of one judge, and is empty if it has none."""

    policy: Shape
    reward_base: Shape
    rewards: list[Shape]  # what scores the rollouts
    labellers: list[Shape]
    revisers: list[Shape]
    gold: list[Shape]
    bonus: list[Shape]
    suites: list[Shape]
    trained_rewards: int  # how many reward models a round trains, counting a `holdout` judge
    prompt_tokens: float  # of a typical prompt
    first_round: bool  # it starts from the original policy, which saves a frozen copy
    copies_policy: bool  # whether the original is still to be copied into the store, as a local folder is
