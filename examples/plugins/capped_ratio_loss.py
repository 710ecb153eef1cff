"""A per-token loss of your own: RLOO's advantages, with a capped probability ratio in place of PPO's clipping.

PPO's clipping gives a token no gradient once its ratio has moved too far. Here the ratio is only a weight, which is
capped, so every token keeps a gradient. The two differ only from a rollout's second update on. In a recipe:

    optimize:
      algorithm: capped_ratio_loss.py:CappedRatioLoss
      options: {max_ratio: 1.5}
      epochs: 2
"""

from pydantic import Field

from rlhf_core.policy.algorithms import RLOO, LossInputs
from rlhf_core.settings import Section


class CappedRatioLoss(RLOO):
    class Options(Section):
        max_ratio: float = Field(2.0, ge=1, description="The largest weight that a token can get.")

    def token_loss(self, inputs: LossInputs):
        """Return each token's loss: -min(π / π_old, max_ratio)·A·log π, with no gradient through the ratio."""
        ratio = (inputs.log_probs - inputs.old_log_probs).exp().detach()
        weight = ratio.clamp(max=self.options.max_ratio)
        return -weight * inputs.advantages * inputs.log_probs
