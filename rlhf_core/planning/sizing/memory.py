"""The memory that one process needs in each stage, split by what holds it.

A trained parameter takes 16 bytes: itself, its gradient and Adam's two moments, all in fp32. A frozen one takes 2 if
products are in bf16. Under `fsdp`, a process holds its share of the blocks, and everything else whole.
"""

import math
from dataclasses import dataclass

from rlhf_core.kernels.head import CHUNK_LOGITS, GPU_CHUNK_LOGITS
from rlhf_core.models.quantising import BYTES_FOR_A_WEIGHT
from rlhf_core.models.settings import Lora, is_quantised
from rlhf_core.planning.sizing.machine import Machine
from rlhf_core.planning.sizing.shapes import RoundModels, Shape
from rlhf_core.recipe import Recipe

Sizes = dict[str, float]  # bytes, by what holds them

FP32_BYTES = 4
TRAINED_BYTES = 16
LIBRARY_BYTES = 1.0e9  # Python, torch, MLflow and Prefect; on a GPU, CUDA's own
NCCL_BYTES = 1.5e9
LOGIT_COPIES = 3  # tensors of the logits' size that exist at once
# A block keeps this many times what passes through its projections and norms, by the bytes of the compute type.
KEPT_FOR_BACKWARD = {2: 1.35, 4: 1.05}
SAVED_BY_FUSED_MLP = 0.25  # of that, on a CPU
BLOCK_COPIES_IN_FLIGHT = 14  # bytes for each weight of a block, as FSDP gathers two and reduces one's gradient
GPU_WASTE = 0.05  # the share of its memory that a GPU's allocator holds, but cannot use
CPU_WASTE = 0.1  # the same for the C library, which keeps freed memory until the stage ends
CPU_WASTE_OF_ACTIVATIONS = 0.3  # where that is more: they are many small blocks, whose gaps the next pass cannot fill
MOST_CPU_WASTE_BYTES = 1e9


@dataclass(frozen=True)
class Sizer:
    recipe: Recipe
    machine: Machine
    models: RoundModels

    def stages(self) -> dict[str, Sizes]:
        """The estimate for each stage of the recipe that loads a model."""
        recipe = self.recipe
        models = self.models
        stages: dict[str, Sizes] = {}
        if not models.policy.is_verified and (recipe.hardware.shards or recipe.is_quantised):
            # Such a model is checked whole on the device, before it is sharded or quantised.
            whole = self.frozen(models.policy) if recipe.optimize.lora else FP32_BYTES * models.policy.parameters
            stages["load"] = {"policy": whole}
        if recipe.sft:
            stages["sft"] = self._fine_tuning()
        if recipe.revise:
            stages["revise"] = self._answering() | {"judge": self._judges(models.revisers)}
        if recipe.collect:
            stages["collect"] = self._answering() | {"judge": self._judges(models.labellers)}
        if models.trained_rewards:
            stages["train-reward"] = self._reward_training()
        if recipe.reward.kind != "pairwise":
            stages["optimize"] = self._optimizing()
        if recipe.reward.kind != "pairwise" and recipe.gold_judge:
            stages["test"] = self._testing()
        return {stage: self._with_overheads(sizes) for stage, sizes in stages.items()}

    def _with_overheads(self, sizes: Sizes) -> Sizes:
        in_use = sum(sizes.values())
        on_a_cpu = max(CPU_WASTE * in_use, CPU_WASTE_OF_ACTIVATIONS * sizes.get("activations", 0))
        waste = GPU_WASTE * in_use if self.machine.gpu else min(on_a_cpu, MOST_CPU_WASTE_BYTES)
        libraries = LIBRARY_BYTES
        hardware = self.recipe.hardware
        if hardware.world_size > 1 and self.machine.gpu:  # the `rlhf` process shares the first worker's GPU
            libraries += LIBRARY_BYTES + NCCL_BYTES
        elif hardware.world_size > 1:
            libraries += LIBRARY_BYTES / hardware.processes
        return {holder: size for holder, size in sizes.items() if size} | {"allocator": waste, "libraries": libraries}

    @property
    def _shards(self) -> int:
        hardware = self.recipe.hardware
        return hardware.world_size if hardware.shards else 1

    def frozen(self, shape: Shape, *, sharded: bool = False, quantised: bool = False) -> float:
        """A model that is only run."""
        compute_bytes = self.machine.compute_bytes
        blocks = float(compute_bytes * shape.in_blocks)
        if quantised:
            blocks -= (compute_bytes - BYTES_FOR_A_WEIGHT) * (shape.in_blocks - shape.in_experts)
        if sharded:
            blocks /= self._shards
        stays_in_bf16 = compute_bytes == shape.stored_bytes == 2 and shape.plain_embeddings
        return blocks + (2 if stays_in_bf16 else FP32_BYTES) * shape.outside_blocks

    def _judges(self, shapes: list[Shape]) -> float:
        """Models that stay whole, in the `rlhf` process."""
        return sum(map(self.frozen, shapes))

    def _trained(self, shape: Shape, lora: Lora | None, frozen_layers: int | None = None) -> float:
        """A model that is trained: its weights, gradients and optimiser state."""
        trained_share = 1 - (frozen_layers or 0) / shape.layers
        if lora:
            adapters = TRAINED_BYTES * shape.adapter_parameters(lora) / self._shards
            return self.frozen(shape, sharded=True, quantised=is_quantised(lora)) + adapters
        blocks = (FP32_BYTES + trained_share * (TRAINED_BYTES - FP32_BYTES)) * shape.in_blocks / self._shards
        return blocks + (TRAINED_BYTES if frozen_layers is None else FP32_BYTES) * shape.outside_blocks

    def _activations(self, shape: Shape, tokens: float, lora: Lora | None, frozen_layers: int | None = None) -> float:
        """What one micro-batch holds for the backward pass, with the weights' copies that it makes."""
        hardware = self.recipe.hardware
        compute_bytes = self.machine.compute_bytes
        layers = shape.layers - (frozen_layers or 0)
        widths = shape.layer_widths + shape.routed_widths
        factor = KEPT_FOR_BACKWARD[compute_bytes]
        if shape.has_fused_mlp and not (lora or self.machine.gpu):
            factor -= SAVED_BY_FUSED_MLP
        block = factor * (compute_bytes * widths + FP32_BYTES * 2 * shape.width)
        if lora and compute_bytes != FP32_BYTES:  # each adapter keeps its own converted copy of its input
            block += compute_bytes * shape.layer_widths / 2
        if hardware.gradient_checkpointing:  # each block keeps only its input, and is run again
            kept = tokens * (2 * block + FP32_BYTES * shape.width * layers)
        else:
            kept = tokens * block * layers

        if hardware.shards:
            return kept + BLOCK_COPIES_IN_FLIGHT * shape.in_blocks / shape.layers
        if compute_bytes != FP32_BYTES and not lora:
            return kept + compute_bytes * shape.in_blocks  # autocast's copies of the weights
        return kept

    def _tokens_in_a_pass(self, rows: int, tokens_in_a_row: float, rows_together: int = 1) -> float:
        """A pass holds up to `micro_batch_tokens`, but never splits the rows of one example."""
        hardware = self.recipe.hardware
        share = math.ceil(rows / hardware.world_size) * tokens_in_a_row
        return max(min(share, hardware.micro_batch_tokens), rows_together * tokens_in_a_row)

    def _reward_training(self) -> Sizes:
        settings = self.recipe.reward
        base = self.models.reward_base
        responses = self.recipe.collect.responses if self.recipe.collect else 2
        length = self.models.prompt_tokens + self.recipe.sampling.max_new_tokens
        length = min(length, settings.max_length or math.inf, base.context)
        tokens = self._tokens_in_a_pass((settings.batch_size or 16) * responses, length, responses)
        training = {
            "reward model": self._trained(base, settings.lora),
            "activations": self._activations(base, tokens, settings.lora),
        }
        measuring = {"reward model": self._judges([base] * max(1, len(self.models.rewards)))}
        return max(training, measuring, key=lambda sizes: sum(sizes.values()))

    def _fine_tuning(self) -> Sizes:
        settings = self.recipe.sft
        assert settings is not None
        answer_tokens = min(settings.max_length or math.inf, self.recipe.sampling.max_new_tokens)
        return {
            "policy": self._trained(self.models.policy, settings.lora),
            "activations": self._update(settings.batch_size, self.models.prompt_tokens + answer_tokens, settings.lora),
        }

    def _answering(self) -> Sizes:
        """A stage that only samples from the policy."""
        sampling = self._sampling(self.recipe.hardware.sampling_rows, processes=1)  # each may fill a batch
        return {"policy": self.frozen(self.models.policy, sharded=True), "sampling": sampling}

    def _testing(self) -> Sizes:
        """The promotion test, which holds the original policy and one other, neither of them quantised.

        Unless they are sharded, one process samples all its answers.
        """
        models = self.models
        policy = self.frozen(models.policy, sharded=True)
        frozen = {"policy": policy, "reference": policy}
        frozen |= {"reward": self._judges(models.rewards), "gold": self._judges(models.gold + models.suites)}
        rows = min(self.recipe.gold.prompts, self.recipe.hardware.sampling_rows)
        return self._offloaded(frozen) | {"sampling": self._sampling(rows, self._shards)}

    def _optimizing(self) -> Sizes:
        settings = self.recipe.optimize
        sizes = {"policy": self._trained(self.models.policy, settings.lora, settings.frozen_layers)}
        if settings.has_separate_critic:
            # It starts as a copy of the policy, or of the reward model if that reads the same tokens.
            alike = [shape for shape in self.models.rewards if shape.vocabulary == self.models.policy.vocabulary]
            critics = [self._trained(shape, settings.lora, settings.frozen_layers) for shape in alike]
            sizes["critic"] = max([sizes["policy"], *critics])
        frozen = self.frozen_in_training()
        working = self._working_memory()
        if not self.offloads:
            return sizes | frozen | working
        # The policy is not trained while a judge is on the device, and so their memories take turns.
        judge = max(size for role, size in frozen.items() if role != "reference")
        turns = [{"reference": frozen["reference"]} | working, {"the reward or a judge, in turn": judge}]
        return sizes | max(turns, key=lambda turn: sum(turn.values()))

    def frozen_in_training(self) -> Sizes:
        """The frozen policies, reward and judges that are held while the policy trains."""
        settings = self.recipe.optimize
        models = self.models
        # In a first round, the original policy is also the one that the round starts from.
        needs_start = models.first_round or settings.uses_start
        copies = 0 if models.first_round else 1  # of the original policy, once it differs from the start
        if needs_start and not settings.lora:  # with LoRA, the start is the trained policy without its adapters
            copies += 1
        if not settings.method.uses_reference and self.recipe.gold_judge is None:
            copies = 0
        return {
            "reference": copies * self.frozen(models.policy, sharded=True, quantised=is_quantised(settings.lora)),
            "reward": sum(self.frozen(shape, sharded=True) for shape in models.rewards),
            "gold": self._judges(models.gold),
            "bonus": self._judges(models.bonus),
        }

    @property
    def offloads(self) -> bool:
        return self.recipe.hardware.offload and self.machine.gpu and not self.recipe.hardware.shards

    def _offloaded(self, frozen: Sizes) -> Sizes:
        return {"one frozen model at a time": max(frozen.values())} if self.offloads else frozen

    def _working_memory(self) -> Sizes:
        """What the two phases of a training step, sampling and updating, hold while they run."""
        settings = self.recipe.optimize
        gold = self.recipe.gold
        tokens_in_a_row = self.models.prompt_tokens + self.recipe.sampling.max_new_tokens
        update = self._update(
            settings.batch_size, tokens_in_a_row, settings.lora, settings.frozen_layers, self._shared_prompt_tokens()
        )
        rows = settings.batch_size
        if self.recipe.gold_judge is not None:
            rows = max(rows, min(self.recipe.hardware.sampling_rows, gold.validation_prompts or gold.prompts))
        sampling = self._sampling(rows, self.recipe.hardware.world_size, in_fp32=not settings.lora)

        # A GPU's allocator hands what one phase has freed to the next. The C library's mostly cannot, except that the
        # fp32 copies for sampling fit where the gradients were.
        if not self.machine.gpu and (settings.lora or self.machine.compute_bytes != FP32_BYTES):
            return {"activations": update, "sampling": sampling}
        return {"activations": update} if update >= sampling else {"sampling": sampling}

    def _shared_prompt_tokens(self) -> float:
        """How many tokens a row saves, on average, where a prompt is read once for all its answers."""
        if self.recipe.hardware.share_prompts is False or not self.models.policy.is_packed:
            return 0.0
        return self.models.prompt_tokens * (1 - 1 / self.recipe.optimize.answers_per_prompt)

    def _update(
        self, rows: int, tokens_in_a_row: float, lora: Lora | None, frozen_layers: int | None = None, shared: float = 0
    ) -> float:
        """A forward and backward pass of the policy: the activations, and one chunk of logits."""
        policy = self.models.policy
        tokens = max(tokens_in_a_row, self._tokens_in_a_pass(rows, tokens_in_a_row - shared))
        chunk_logits = GPU_CHUNK_LOGITS if self.machine.gpu else CHUNK_LOGITS
        logits = LOGIT_COPIES * FP32_BYTES * min(chunk_logits, tokens * policy.vocabulary)
        # On a GPU the output layer is converted whole, and a pass's gradient of it stands beside the earlier passes'.
        output_layer = 0 if lora or not self.machine.gpu else 8 * policy.width * policy.vocabulary
        return self._activations(policy, tokens, lora, frozen_layers) + logits + output_layer

    def _sampling(self, rows: int, processes: int, *, in_fp32: bool = False) -> float:
        """Sampling `rows` answers: copies of the weights in the form that decodes fastest, the cache, and logits."""
        hardware = self.recipe.hardware
        policy = self.models.policy
        rows = min(hardware.sampling_rows, math.ceil(rows / processes))
        # Every row of the cache is as long as the longest prompt, which may be twice the typical one.
        prompt_tokens = min(self.recipe.policy.max_prompt_tokens or math.inf, 2 * self.models.prompt_tokens)
        answer_tokens = max(self.recipe.sampling.max_new_tokens, self.recipe.served_tokens)
        cache = rows * (prompt_tokens + answer_tokens) * policy.layers * policy.cache_width

        is_converted = not self.machine.gpu or (in_fp32 and self.machine.compute_bytes != FP32_BYTES)
        copied = policy.width * policy.vocabulary if is_converted else 0.0
        if hardware.shards and not hardware.gather_to_sample:
            copied += 2 * policy.in_blocks / policy.layers
        elif hardware.shards or is_converted:
            copied += policy.in_blocks
        return self.machine.compute_bytes * (copied + cache) + LOGIT_COPIES * FP32_BYTES * rows * policy.vocabulary
