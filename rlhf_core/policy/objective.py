"""The seam between the training loop and a method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy
from rlhf_core.hashing import generator
from rlhf_core.kernels.blocks import blocks_of
from rlhf_core.models.trunk import Episode, Trunk
from rlhf_core.policy.likelihood import accumulate_likelihood
from rlhf_core.policy.settings import OptimizeSettings


@dataclass(frozen=True)
class Step:
    metrics: dict[str, float]
    audit: list[dict[str, object]] = field(default_factory=list)


class Objective(ABC):
    """A source of batches and a loss. A method adds gradients to `optimiser`, and then calls `update`."""

    def __init__(self, policy: Policy, settings: OptimizeSettings, seed: int) -> None:
        self.policy, self.settings, self.seed = policy, settings, seed
        self.corpus: Sequence[Episode] = ()  # for `ptx`
        self.prepare(policy.model, policy.decoder.trunk)
        self.first_rate = settings.first_rate(policy.decoder.head.linear.in_features)
        self.optimiser = Optimiser(
            "policy",
            policy.model.parameters(),
            policy.hardware,
            self.first_rate,
            settings.max_grad_norm,
            settings.epsilon,
        )

    @abstractmethod
    def step(self, number: int) -> Step:
        """Draw batch `number`, counted from 1, and learn from it."""

    def prepare(self, model: nn.Module, trunk: Trunk) -> None:
        """Freeze and shard a model that will be trained."""
        if self.settings.frozen_layers is not None:
            freeze_first_layers(model, self.settings.frozen_layers)
        trunk.require_shardable()
        trunk.hardware.shard(trunk.layers)

    def update(self, number: int, index: int = 0) -> dict[str, float]:
        """Step `number`'s update `index`, with the language-modelling loss mixed in (Ouyang et al. 2022)."""
        metrics, ptx = {}, self.settings.ptx
        if ptx is not None:
            drawn = generator(self.seed, "ptx", number, index).integers(len(self.corpus), size=ptx.windows)
            windows, decoder = [self.corpus[at] for at in drawn], self.policy.decoder.untempered()
            metrics["policy/ptx_loss"] = accumulate_likelihood(decoder, self.optimiser, windows, scale=ptx.coefficient)
        return metrics | {"policy/grad_norm": self.optimiser.step(self.rate_at(number))}

    def rate_at(self, number: int) -> float:
        """The learning rate of step `number`, as a multiple of the first."""
        return self.settings.rate_at(number)

    def state(self) -> dict[str, Tensor]:
        """All that a resumed run needs besides the saved policy, whose adapters are merged in for good."""
        return self.optimiser.state(weights=self.settings.lora is not None)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.optimiser.restore(state)


def freeze_first_layers(model: nn.Module, count: int) -> None:
    """Freeze the embeddings (and an output layer tied to them) and the first `count` blocks."""
    blocks = blocks_of(model)
    if count >= len(blocks):
        raise InputError(f"`optimize.frozen_layers` is {count}, and the model has {len(blocks)} layers. Lower it.")
    for module in [*(module for module in model.modules() if isinstance(module, nn.Embedding)), *blocks[:count]]:
        module.requires_grad_(False)


def batch_at(step: int, size: int, count: int, seed: int) -> list[int]:
    """Of `count` items, each once before any comes again. The step alone fixes the position."""
    places = [divmod(place, count) for place in range((step - 1) * size, step * size)]
    orders = {lap: generator(seed, "prompts", lap).permutation(count) for lap in {lap for lap, _ in places}}
    return [int(orders[lap][index]) for lap, index in places]
