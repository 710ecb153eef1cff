"""The base of algorithms that minimise a loss on each sampled token.

Shapes: R response tokens, end to end.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlhf_core.policy.algorithm import Algorithm
from rlhf_core.policy.algorithms.policy_gradient.losses import clipped_objective
from rlhf_core.policy.traits import UPDATE_KEYS

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LossInputs:
    """What a per-token loss is given. Every tensor is [R], with no padding."""

    log_probs: Tensor  # under the policy as it is now. The gradient flows through these
    old_log_probs: Tensor  # under the policy that sampled the tokens
    reference_log_probs: Tensor  # NaN if the algorithm uses no reference
    advantages: Tensor
    entropy: Tensor | None  # with its gradient. None unless `uses_entropy` or `optimize.entropy_bonus` asks for it
    beta: float  # the weight of KL at this step


class PolicyGradient(Algorithm):
    """An algorithm with a loss for each token, which is PPO's clipped one unless a subclass replaces `token_loss`."""

    own_keys: tuple[str, ...] = UPDATE_KEYS
    uses_entropy = False  # whether `token_loss` reads `LossInputs.entropy`, which takes time and memory to compute

    @property
    def pays_for_kl(self) -> bool:
        return self.uses_reference

    def overrides_to_stay_closer(self) -> list[str]:
        if not self.pays_for_kl:
            return []
        larger_beta = max(0.05, 3 * self.settings.kl.beta)
        return [f"optimize.kl.beta={larger_beta:.3g}"]

    def token_loss(self, inputs: LossInputs) -> Tensor:
        """Return the loss of each token, [R]. The caller masks and averages it, and adds the entropy bonus.

        Tokens arrive in chunks that cut across answers, so a token's loss must depend on that token alone.
        """
        settings = self.settings
        return -clipped_objective(
            inputs.log_probs, inputs.old_log_probs, inputs.advantages, settings.clip, settings.clip_high
        )
