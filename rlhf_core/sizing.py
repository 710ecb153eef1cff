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

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError, brief
from rlhf_core.kernels.blocks import blocks_of, count_parameters
from rlhf_core.kernels.head import CHUNK_LOGITS, GPU_CHUNK_LOGITS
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
        """Under FSDP2, a process's slice of the blocks, and a whole copy of the weights while it samples."""
        share, own = 1 - (frozen_layers or 0) / shape.layers, self.recipe.hardware
        slices, outside = own.world_size if own.strategy == "fsdp" else 1, shape.parameters - shape.in_blocks
        weights = (self._compute if lora else 4) * shape.in_blocks
        blocks = weights + share * (
            TRAINED * lora.rank * shape.layer_widths * shape.layers if lora else (TRAINED - 4) * shape.in_blocks
        )
        return (
            blocks / slices + weights * (slices > 1) + outside * (4 if lora or frozen_layers is not None else TRAINED)
        )

    def activations(self, shape: Shape, tokens: float, frozen_layers: int | None = None) -> float:
        """A block keeps about as much for the backward pass as passes through its projections."""
        tokens = min(tokens, self.recipe.hardware.micro_batch_tokens)
        layers = shape.layers - (frozen_layers or 0)
        block = self._compute * shape.layer_widths + 4 * 2 * shape.width
        recomputed = self.recipe.hardware.gradient_checkpointing
        return tokens * (2 * block + 4 * shape.width * layers if recomputed else block * layers)

    def reward_training(self, base: Shape, answer_tokens: float) -> dict[str, float]:
        own, responses = self.recipe.reward, self.recipe.collect.responses if self.recipe.collect else 2
        tokens = (own.batch_size or 16) * responses * min(answer_tokens, own.max_length, base.context)
        roles = {"reward model": self.trained(base, own.lora), "activations": self.activations(base, tokens)}
        return roles | {"libraries": LIBRARIES}

    def fine_tuning(self, policy: Shape, prompt_tokens: float) -> dict[str, float]:
        own = self.recipe.sft
        assert own is not None
        update = self._update(
            policy, own.batch_size, prompt_tokens, min(own.max_length, self.recipe.optimize.max_new_tokens)
        )
        return {"policy": self.trained(policy, own.lora), "activations": update, "libraries": LIBRARIES}

    def answering(self, policy: Shape, prompt_tokens: float) -> dict[str, float]:
        sampling = self._sampling(policy, self.recipe.hardware.sampling_rows, prompt_tokens)
        return {"policy": self.frozen(policy), "sampling": sampling, "libraries": LIBRARIES}

    def optimizing(
        self, policy: Shape, others: dict[str, float], prompt_tokens: float, *, first_round: bool
    ) -> dict[str, float]:
        """`others` are the frozen reward and judges."""
        own, gold = self.recipe.optimize, self.recipe.gold
        learner, watched = self.trained(policy, own.lora, own.frozen_layers), self.recipe.gold_judge is not None
        roles = {"policy": learner, "critic": learner * own.has_separate_critic}
        copies = int(not own.lora) if first_round else 1 + int(own.uses_start and not own.lora)
        frozen = {"reference": copies * (own.uses_reference or watched) * self.frozen(policy), **others}
        if self.recipe.hardware.offload and self.hardware.gpu:
            frozen = {"one frozen model at a time": max(self.frozen(policy) * bool(copies), *others.values())}
        update = self._update(policy, own.batch_size, prompt_tokens, own.max_new_tokens, own.frozen_layers)
        update += 0 if self._compute == 4 or own.lora else self._compute * policy.parameters  # autocast's copies
        rows = max(own.batch_size, (gold.validation_prompts or gold.prompts) * watched)
        sampling = self._sampling(policy, min(self.recipe.hardware.sampling_rows, rows), prompt_tokens)
        # A GPU's allocator hands what one phase has freed to the next. The C library's mostly cannot.
        passing = {"activations": update, "sampling": sampling}
        roles |= frozen | (dict([max(passing.items(), key=lambda item: item[1])]) if self.hardware.gpu else passing)
        return {role: size for role, size in roles.items() if size} | {"libraries": LIBRARIES}

    def _update(self, policy: Shape, rows: int, prompt: float, answer: int, frozen_layers: int | None = None) -> float:
        logits = min(GPU_CHUNK_LOGITS if self.hardware.gpu else CHUNK_LOGITS, rows * answer * policy.vocabulary)
        return self.activations(policy, rows * (prompt + answer), frozen_layers) + 3 * 4 * logits

    def _sampling(self, policy: Shape, rows: int, prompt_tokens: float) -> float:
        """A copy of the weights in the form that decodes fastest, the cache, and one token's logits."""
        cache = rows * (prompt_tokens + self.recipe.optimize.max_new_tokens) * policy.layers * policy.cache_width
        return self._compute * (policy.parameters + cache) + 3 * 4 * rows * policy.vocabulary
