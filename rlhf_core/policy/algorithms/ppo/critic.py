"""PPO's critic, which predicts at each token of a response the reward that is still to come."""

from typing import Self

import torch
from torch import Tensor, nn

from rlhf_core.distributed.placement import copy_of
from rlhf_core.generation.policy import Policy
from rlhf_core.kernels.blocks import text_layers
from rlhf_core.models.adapters import add_adapters
from rlhf_core.models.quantising import quantise_blocks
from rlhf_core.models.settings import Lora, is_quantised
from rlhf_core.models.storage.loading import context_length
from rlhf_core.models.trunk import Trunk
from rlhf_core.reward.model import RewardModel


class Critic:
    """A linear head on a transformer's hidden states.

    A separate critic has its own `trunk`: the transformer's layers. A shared one has None, and reads the policy's.
    """

    def __init__(self, head: nn.Linear, trunk: Trunk | None) -> None:
        self.head = head
        self.trunk = trunk

    @classmethod
    def create(cls, policy: Policy, reward: RewardModel | None, *, shared: bool, lora: Lora | None = None) -> Self:
        """Make an untrained critic for the policy.

        A separate critic starts as a copy of the reward model if that reads the policy's tokens. Otherwise it starts as
        a copy of the policy. Like a shared critic, it then has a head of zeros.
        """
        hardware = policy.hardware
        head = nn.Linear(policy.decoder.head.linear.in_features, 1, device=hardware.device)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        if shared:
            return cls(head, None)

        model_to_copy = policy.model
        if reward is not None and _reads_same_tokens(reward, policy):
            model_to_copy = reward.classifier.model
            _copy_reward_head(reward, head)
        layers = copy_of(text_layers(model_to_copy))
        hardware.place(layers, trainable=lora is None, defer=is_quantised(lora))
        if lora:
            add_adapters(layers, lora, seed=0)
        if is_quantised(lora):
            quantise_blocks(layers, hardware.precision)
        return cls(head, Trunk(layers, hardware))

    def parameters(self) -> list[nn.Parameter]:
        """The head's parameters, and then those of a separate critic's trunk."""
        parameters = list(self.head.parameters())
        if self.trunk is not None:
            parameters += self.trunk.layers.parameters()
        return parameters

    def values(self, hidden: Tensor) -> Tensor:
        """One value for each of the hidden states [tokens, width]."""
        return self.head(hidden.float())[:, 0]


def _copy_reward_head(reward: RewardModel, head: nn.Linear) -> None:
    """Make `head` give the reward model's normalised score: (raw score - mean) / standard deviation."""
    scoring = reward.scoring
    weight = reward.classifier.model.score.weight.detach().to(head.weight.device, torch.float32)
    head.weight = nn.Parameter(weight / scoring.std)
    nn.init.constant_(head.bias, -scoring.mean / scoring.std)


def _reads_same_tokens(reward: RewardModel, policy: Policy) -> bool:
    """Whether the reward model is a decoder with one score, the policy's vocabulary, and at least its context."""
    model = reward.classifier.model
    tokenizer = reward.encoder.tokenizer
    return (
        reward.classifier.trunk is not None
        and model.config.num_labels == 1
        and context_length(model.config, tokenizer) >= policy.context
        and tokenizer.get_vocab() == policy.encoder.tokenizer.get_vocab()
    )
