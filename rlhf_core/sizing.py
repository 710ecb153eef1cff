"""Estimating how much memory a recipe's stages will take, from its models' configurations alone.

A trained parameter takes 16 bytes: itself, its gradient and Adam's two moments, all in fp32. A frozen one takes 4, or
2 if it is a projection's and products are in bf16.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers.pytorch_utils import Conv1D

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError, brief
from rlhf_core.kernels.blocks import blocks_of, count_parameters, text_layers
from rlhf_core.kernels.head import CHUNK_LOGITS, GPU_CHUNK_LOGITS
from rlhf_core.models.classes import classifier_class, policy_class
from rlhf_core.models.loading import load_config, quietly
from rlhf_core.models.settings import Lora
from rlhf_core.models.source import REMOTE_CODE
from rlhf_core.recipe import Recipe

FP32_BYTES = 4
TRAINED_BYTES = 16
LIBRARY_BYTES = 0.8e9  # Python, torch, MLflow and Prefect; on a GPU, CUDA's own
LOGIT_COPIES = 3  # tensors of the logits' size that exist at once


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


@quietly()
def shape_of(name: str, folder: Path, *, policy: bool = False) -> Shape:
    """The shape of the model whose configuration is in `folder`: as a language model if `policy`, else a classifier."""
    config = load_config(name, folder)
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
    return Shape(
        parameters=count_parameters(model),
        in_blocks=count_parameters(blocks),
        layers=len(blocks),
        width=width,
        layer_widths=sum(sum(projection.get_parameter("weight").shape) for projection in projections),
        cache_width=2 * key_value_heads * head_width,
        vocabulary=text_config.vocab_size,
        context=_setting(text_config, "max_position_embeddings", 2**20),
    )


def _setting(config: Any, name: str, default: int) -> int:
    """A value of a model's configuration, or `default` where it is missing or None."""
    return getattr(config, name, None) or default


def available(hardware: Hardware) -> float:
    """The bytes of memory to plan for: the recipe's figure, else the GPU's, else the machine's or its container's."""
    if hardware.settings.memory:
        return hardware.settings.memory * 1e9
    if hardware.gpu:
        return torch.cuda.get_device_properties(hardware.device).total_memory
    memory = psutil.virtual_memory().total
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else ""
    if limit.isdigit():  # it reads "max" where there is none
        return min(memory, int(limit))
    return memory


@dataclass(frozen=True)
class Sizer:
    """Estimates one process's memory, in bytes. The estimate of a whole stage is split by what holds the memory."""

    recipe: Recipe
    hardware: Hardware

    @property
    def _compute_bytes(self) -> int:
        """The size of a number in the precision of the matrix products: 4, or 2 in bf16."""
        return self.hardware.dtype.itemsize

    def frozen(self, shape: Shape) -> float:
        """A model that is only run."""
        outside_blocks = shape.parameters - shape.in_blocks
        return self._compute_bytes * shape.in_blocks + FP32_BYTES * outside_blocks

    def trained(self, shape: Shape, lora: Lora | None, frozen_layers: int | None = None) -> float:
        """A model that is trained: its weights, gradients and optimiser state.

        Under FSDP2 a process holds its slice of the blocks, and a whole copy of their weights while it samples.
        """
        if lora:
            weights = self._compute_bytes * shape.in_blocks
            training_state = TRAINED_BYTES * lora.rank * shape.layer_widths * shape.layers
        else:
            weights = FP32_BYTES * shape.in_blocks
            training_state = (TRAINED_BYTES - FP32_BYTES) * shape.in_blocks
        trained_share = 1 - (frozen_layers or 0) / shape.layers
        blocks = weights + trained_share * training_state

        settings = self.recipe.hardware
        if settings.strategy == "fsdp" and settings.world_size > 1:
            blocks = blocks / settings.world_size + weights

        embeddings_are_frozen = lora is not None or frozen_layers is not None
        bytes_outside_blocks = FP32_BYTES if embeddings_are_frozen else TRAINED_BYTES
        return blocks + (shape.parameters - shape.in_blocks) * bytes_outside_blocks

    def activations(self, shape: Shape, tokens: float, frozen_layers: int | None = None) -> float:
        """What one micro-batch keeps for the backward pass. A block keeps about what passes through its projections."""
        tokens = min(tokens, self.recipe.hardware.micro_batch_tokens)
        layers = shape.layers - (frozen_layers or 0)
        block = self._compute_bytes * shape.layer_widths + FP32_BYTES * 2 * shape.width
        if self.recipe.hardware.gradient_checkpointing:  # each block keeps only its input, and is run again
            return tokens * (2 * block + FP32_BYTES * shape.width * layers)
        return tokens * (block * layers)

    def reward_training(self, base: Shape, answer_tokens: float) -> dict[str, float]:
        """The stage that trains a reward model from `base`."""
        settings = self.recipe.reward
        responses = self.recipe.collect.responses if self.recipe.collect else 2
        texts = (settings.batch_size or 16) * responses
        tokens = texts * min(answer_tokens, settings.max_length, base.context)
        return {
            "reward model": self.trained(base, settings.lora),
            "activations": self.activations(base, tokens),
            "libraries": LIBRARY_BYTES,
        }

    def fine_tuning(self, policy: Shape, prompt_tokens: float) -> dict[str, float]:
        """The stage that fine-tunes the policy on demonstrations."""
        settings = self.recipe.sft
        assert settings is not None
        answer_tokens = min(settings.max_length, self.recipe.optimize.max_new_tokens)
        return {
            "policy": self.trained(policy, settings.lora),
            "activations": self._update(policy, settings.batch_size, prompt_tokens, answer_tokens),
            "libraries": LIBRARY_BYTES,
        }

    def answering(self, policy: Shape, prompt_tokens: float) -> dict[str, float]:
        """A stage that only samples from the policy."""
        sampling = self._sampling(policy, self.recipe.hardware.sampling_rows, prompt_tokens)
        return {"policy": self.frozen(policy), "sampling": sampling, "libraries": LIBRARY_BYTES}

    def optimizing(
        self, policy: Shape, others: dict[str, float], prompt_tokens: float, *, first_round: bool
    ) -> dict[str, float]:
        """The stage that trains the policy. `others` gives the bytes of the frozen reward and judges, by name."""
        settings = self.recipe.optimize
        sizes = {"policy": self.trained(policy, settings.lora, settings.frozen_layers)}
        if settings.has_separate_critic:
            sizes["critic"] = sizes["policy"]
        sizes |= self._frozen_models(policy, others, first_round=first_round)
        sizes |= self._working_memory(policy, prompt_tokens)
        sizes["libraries"] = LIBRARY_BYTES
        return {holder: size for holder, size in sizes.items() if size}

    def _frozen_models(self, policy: Shape, others: dict[str, float], *, first_round: bool) -> dict[str, float]:
        """The frozen policies, reward and judges that are held while the policy trains."""
        settings = self.recipe.optimize
        # In a first round, the original policy is also the one that the round starts from.
        needs_start = first_round or settings.uses_start
        copies = 0 if first_round else 1  # of the original policy, once it differs from the start
        if needs_start and not settings.lora:  # with LoRA, the start is the trained policy without its adapters
            copies += 1

        if self.recipe.hardware.offload and self.hardware.gpu:
            one_copy = self.frozen(policy) if copies else 0
            return {"one frozen model at a time": max([one_copy, *others.values()])}
        if not settings.uses_reference and self.recipe.gold_judge is None:
            copies = 0
        return {"reference": copies * self.frozen(policy), **others}

    def _working_memory(self, policy: Shape, prompt_tokens: float) -> dict[str, float]:
        """What the two phases of a training step, sampling and updating, hold while they run."""
        settings = self.recipe.optimize
        gold = self.recipe.gold
        update = self._update(
            policy, settings.batch_size, prompt_tokens, settings.max_new_tokens, settings.frozen_layers
        )
        if self._compute_bytes != FP32_BYTES and not settings.lora:
            update += self._compute_bytes * policy.parameters  # autocast's copies of the weights

        rows = settings.batch_size
        if self.recipe.gold_judge is not None:
            rows = max(rows, gold.validation_prompts or gold.prompts)
        sampling = self._sampling(policy, min(self.recipe.hardware.sampling_rows, rows), prompt_tokens)

        # A GPU's allocator hands what one phase has freed to the next. The C library's mostly cannot.
        if not self.hardware.gpu:
            return {"activations": update, "sampling": sampling}
        return {"activations": update} if update >= sampling else {"sampling": sampling}

    def _update(
        self, policy: Shape, rows: int, prompt_tokens: float, answer_tokens: int, frozen_layers: int | None = None
    ) -> float:
        """A forward and backward pass over `rows` answers: the activations, and one chunk of logits."""
        chunk_logits = GPU_CHUNK_LOGITS if self.hardware.gpu else CHUNK_LOGITS
        logits = min(chunk_logits, rows * answer_tokens * policy.vocabulary)
        activations = self.activations(policy, rows * (prompt_tokens + answer_tokens), frozen_layers)
        return activations + LOGIT_COPIES * FP32_BYTES * logits

    def _sampling(self, policy: Shape, rows: int, prompt_tokens: float) -> float:
        """Sampling `rows` answers: the weights in the form that decodes fastest, the cache, and one token's logits."""
        cache = rows * (prompt_tokens + self.recipe.optimize.max_new_tokens) * policy.layers * policy.cache_width
        logits = rows * policy.vocabulary
        return self._compute_bytes * (policy.parameters + cache) + LOGIT_COPIES * FP32_BYTES * logits
