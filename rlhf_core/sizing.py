"""How much memory a recipe's stages will take, from its models' configurations alone.

A trained parameter takes 16 bytes: itself, its gradient and Adam's two moments, all in fp32. A frozen one takes 4, or
2 if it is a projection's and products are in bf16.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers as hf
from transformers.pytorch_utils import Conv1D

from rlhf_core.errors import InputError, brief
from rlhf_core.models.blocks import blocks_of, count_parameters
from rlhf_core.models.hardware import Hardware
from rlhf_core.models.head import CHUNK_LOGITS, GPU_CHUNK_LOGITS
from rlhf_core.models.loading import quietly
from rlhf_core.models.settings import Lora
from rlhf_core.models.source import REMOTE_CODE
from rlhf_core.recipe import Recipe

TRAINED = 16
LIBRARIES = 0.8e9  # Python, torch, MLflow and Prefect; on a GPU, CUDA's own


@dataclass(frozen=True)
class Shape:
    parameters: int
    in_blocks: int
    layers: int
    width: int
    layer_widths: int  # inputs and outputs of one block's projections, added up
    cache_width: int  # of one layer's keys and values together
    vocabulary: int
    context: int


@quietly()
def shape_of(name: str, folder: Path, *, policy: bool = False) -> Shape:
    kind = hf.AutoModelForCausalLM if policy else hf.AutoModelForSequenceClassification
    try:
        config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=REMOTE_CODE.get())
        with torch.device("meta"):
            model = kind.from_config(config, trust_remote_code=REMOTE_CODE.get())
    except Exception as error:
        raise InputError(f"'{name}' does not load as {kind.__name__} ({brief(error)}).") from error
    blocks, config = blocks_of(model), config.get_text_config()
    projections = [own for own in blocks[0].modules() if type(own) in (torch.nn.Linear, Conv1D)]
    heads, width = getattr(config, "num_attention_heads", 1), model.get_input_embeddings().embedding_dim
    return Shape(
        parameters=count_parameters(model),
        in_blocks=count_parameters(blocks),
        layers=len(blocks),
        width=width,
        layer_widths=sum(sum(own.get_parameter("weight").shape) for own in projections),
        cache_width=2 * _setting(config, "num_key_value_heads", heads) * _setting(config, "head_dim", width // heads),
        vocabulary=config.vocab_size,
        context=_setting(config, "max_position_embeddings", 2**20),
    )


def _setting(config: Any, name: str, default: int) -> int:
    return getattr(config, name, None) or default


def available(hardware: Hardware) -> float:
    if hardware.settings.memory:
        return hardware.settings.memory * 1e9
    if hardware.gpu:
        return torch.cuda.get_device_properties(hardware.device).total_memory
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else ""
    return min(psutil.virtual_memory().total, int(allowed) if allowed.isdigit() else float("inf"))


@dataclass(frozen=True)
class Sizer:
    """Each result is in bytes, by role."""

    recipe: Recipe
    hardware: Hardware

    @property
    def _compute(self) -> int:
        return self.hardware.dtype.itemsize

    def frozen(self, shape: Shape) -> float:
        return self._compute * shape.in_blocks + 4 * (shape.parameters - shape.in_blocks)

    def trained(self, shape: Shape, lora: Lora | None, frozen_layers: int | None = None) -> float:
        share = 1 - (frozen_layers or 0) / shape.layers
        if lora:
            return self.frozen(shape) + TRAINED * share * lora.rank * shape.layer_widths * shape.layers
        learning = shape.parameters if frozen_layers is None else share * shape.in_blocks
        return 4 * shape.parameters + (TRAINED - 4) * learning

    def activations(self, shape: Shape, tokens: float, frozen_layers: int | None = None) -> float:
        """A block keeps about as much for the backward pass as passes through its projections."""
        tokens = min(tokens, self.recipe.hardware.micro_batch_tokens)
        layers = shape.layers - (frozen_layers or 0)
        block = self._compute * shape.layer_widths + 4 * 2 * shape.width
        recomputed = self.recipe.hardware.gradient_checkpointing
        return tokens * (2 * block + 4 * shape.width * layers if recomputed else block * layers)

    def reward_training(self, base: Shape, answer_tokens: float) -> dict[str, float]:
        own, responses = self.recipe.reward, self.recipe.collect.responses if self.recipe.collect else 2
        tokens = own.batch_size * responses * min(answer_tokens, own.max_length, base.context)
        roles = {"reward model": self.trained(base, own.lora), "activations": self.activations(base, tokens)}
        return roles | {"libraries": LIBRARIES}

    def optimizing(
        self, policy: Shape, others: dict[str, float], prompt_tokens: float, *, first_round: bool
    ) -> dict[str, float]:
        """`others` are the frozen reward and judge."""
        own, length = self.recipe.optimize, prompt_tokens + self.recipe.optimize.max_new_tokens
        learner = self.trained(policy, own.lora, own.frozen_layers)
        roles = {"policy": learner, "critic": learner * (own.algorithm == "ppo" and own.critic.kind == "separate")}
        needs_start = own.kl_budget is not None or own.kl.reference == "start"
        copies = int(not own.lora) if first_round else 1 + int(needs_start and not own.lora)
        roles |= {"reference": copies * self.frozen(policy), **others}

        chunk = GPU_CHUNK_LOGITS if self.hardware.gpu else CHUNK_LOGITS
        logits = 3 * 4 * min(chunk, own.batch_size * own.max_new_tokens * policy.vocabulary)
        casts = 0 if self._compute == 4 or own.lora else self._compute * policy.parameters
        update = self.activations(policy, own.batch_size * length, own.frozen_layers) + logits + casts
        evaluated = self.recipe.gold.validation_prompts or self.recipe.gold.prompts
        rows = min(self.recipe.hardware.sampling_rows, max(own.batch_size, evaluated * bool(self.recipe.gold_judge)))
        cache = rows * length * policy.layers * policy.cache_width
        sampling = self._compute * (policy.parameters + cache) + 3 * 4 * rows * policy.vocabulary
        roles |= {"activations": update} if update > sampling else {"sampling": sampling}
        return {role: size for role, size in roles.items() if size} | {"libraries": LIBRARIES}
