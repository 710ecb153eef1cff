"""The base of all objectives. The training loop knows a method of training only through this class."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from rlhf_core.data.records import Comparison
from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Scorer
from rlhf_core.kernels.blocks import blocks_of
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.trunk import Trunk
from rlhf_core.policy.likelihood import accumulate_likelihood
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.runtime.hashing import generator
from rlhf_core.runtime.reporter import SILENT, Reporter


@dataclass(frozen=True)
class Step:
    """What one training step reports."""

    metrics: dict[str, float]
    audit: list[dict[str, object]] = field(default_factory=list)  # a table with a row for each sampled answer


@dataclass(frozen=True)
class OfflineSource:
    """The stored comparisons, with the policy to train on them and its frozen reference."""

    policy: Policy
    reference: Policy
    comparisons: Sequence[Comparison]
    settings: OptimizeSettings
    seed: int
    reporter: Reporter = SILENT
    reward: Scorer | None = None  # the round's or, for an algorithm that needs none, its own implicit reward


class Objective(ABC):
    """A source of batches and a loss. In `step`, a subclass adds gradients to `optimiser` and then calls `update`."""

    def __init__(self, policy: Policy, settings: OptimizeSettings, seed: int) -> None:
        self.policy = policy
        self.settings = settings
        self.seed = seed
        self.corpus: Sequence[Exchange] = ()  # the pieces of the text that `optimize.ptx` mixes in
        self.freeze_and_shard(policy.model, policy.decoder.trunk)
        hidden_size = policy.decoder.head.linear.in_features
        self.first_rate = settings.first_rate(hidden_size)
        self.optimiser = Optimiser(
            "policy",
            policy.model.parameters(),
            policy.hardware,
            learning_rate=self.first_rate,
            max_grad_norm=settings.max_grad_norm,
            eps=settings.epsilon,
        )

    @abstractmethod
    def step(self, number: int) -> Step:
        """Draw batch `number`, counted from 1, and learn from it."""

    def wait_for_background_work(self) -> None:  # noqa: B027 - most objectives have none
        """Return once nothing that `step` has begun is still using the generator or the reward."""

    def freeze_and_shard(self, model: nn.Module, trunk: Trunk) -> None:
        """Make a model ready to train: freeze the layers that the recipe names, and shard it over the processes."""
        if self.settings.frozen_layers is not None:
            freeze_first_layers(model, self.settings.frozen_layers)
        trunk.require_shardable()
        trunk.hardware.shard(trunk.layers)

    def update(self, number: int, index: int = 0) -> dict[str, float]:
        """Apply the accumulated gradients to the policy, as update `index` of step `number`. Returns its metrics.

        With `optimize.ptx`, the language-modelling loss on a few pieces of text is added first (Ouyang et al. 2022).
        """
        metrics = {}
        ptx = self.settings.ptx
        if ptx is not None:
            drawn = generator(self.seed, "ptx", number, index).integers(len(self.corpus), size=ptx.windows)
            windows = [self.corpus[position] for position in drawn]
            decoder = self.policy.decoder.untempered()
            metrics["policy/ptx_loss"] = accumulate_likelihood(decoder, self.optimiser, windows, scale=ptx.coefficient)
        metrics["policy/grad_norm"] = self.optimiser.step(self.rate_at(number))
        return metrics

    def rate_at(self, number: int) -> float:
        """The learning rate of step `number`, as a multiple of the first."""
        return self.settings.rate_at(number)

    def state(self) -> dict[str, Tensor]:
        """All that a resumed run needs, the trained weights in fp32 included. Keys have the form `ROLE/INDEX/NAME`."""
        return self.optimiser.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `state` returned."""
        self.optimiser.restore(state)


def freeze_first_layers(model: nn.Module, count: int) -> None:
    """Freeze the embeddings (and an output layer tied to them) and the first `count` blocks."""
    blocks = blocks_of(model)
    if count >= len(blocks):
        raise InputError(f"`optimize.frozen_layers` is {count}, and the model has {len(blocks)} layers. Lower it.")
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    for module in [*embeddings, *blocks[:count]]:
        module.requires_grad_(False)


def batch_at(step: int, size: int, count: int, seed: int) -> list[int]:
    """The indices of the `size` items, out of `count`, that make up the batch of that step.

    Each epoch takes every item once, in a new order. The batch follows from the step alone, so a resumed run needs no
    saved position.
    """
    order_in_epoch = {}
    batch = []
    for position in range((step - 1) * size, step * size):
        epoch, index = divmod(position, count)
        if epoch not in order_in_epoch:
            order_in_epoch[epoch] = generator(seed, "prompts", epoch).permutation(count)
        batch.append(int(order_in_epoch[epoch][index]))
    return batch
