"""The value of each state of a response."""

import copy
from typing import Self

import torch
from torch import Tensor, nn

from rlhf_core.generation.policy import Policy
from rlhf_core.models.adapters import add_adapters
from rlhf_core.models.loading import context_length
from rlhf_core.models.settings import Lora
from rlhf_core.models.trunk import Trunk
from rlhf_core.reward.model import RewardModel


class Critic:
    """A linear head, on a trunk of its own or, without one, on the policy's."""

    def __init__(self, head: nn.Linear, trunk: Trunk | None) -> None:
        self.head = head
        self.trunk = trunk

    @classmethod
    def create(cls, policy: Policy, reward: RewardModel | None, *, shared: bool, lora: Lora | None = None) -> Self:
        """A separate critic starts as the reward model if that reads the policy's tokens; else as the policy."""
        hardware = policy.hardware
        head = nn.Linear(policy.decoder.head.linear.in_features, 1, device=hardware.device)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        if shared:
            return cls(head, None)
        origin = policy.model
        if reward is not None and _reads_same_tokens(reward, policy):
            origin, scoring = reward.classifier.model, reward.scoring
            head.weight = nn.Parameter(origin.score.weight.detach().to(hardware.device, torch.float32) / scoring.std)
            nn.init.constant_(head.bias, -scoring.mean / scoring.std)
        layers = copy.deepcopy(origin.base_model)
        layers = layers if lora else layers.float()
        hardware.place(layers, trainable=lora is None)
        if lora:
            add_adapters(layers, lora, seed=0)
        return cls(head, Trunk(layers, hardware))

    def parameters(self) -> list[nn.Parameter]:
        return [*self.head.parameters(), *(self.trunk.layers.parameters() if self.trunk else ())]

    def values(self, hidden: Tensor) -> Tensor:
        return self.head(hidden.float())[:, 0]


def _reads_same_tokens(reward: RewardModel, policy: Policy) -> bool:
    model, tokenizer = reward.classifier.model, reward.encoder.tokenizer
    return (
        reward.classifier.trunk is not None
        and model.config.num_labels == 1
        and context_length(model, tokenizer) >= context_length(policy.model, policy.encoder.tokenizer)
        and tokenizer.get_vocab() == policy.encoder.tokenizer.get_vocab()
    )
