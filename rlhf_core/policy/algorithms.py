"""From `optimize.algorithm` to its objective, for the methods that learn from rollouts."""

from rlhf_core.judges.model import ModelScorer
from rlhf_core.policy.critic import Critic
from rlhf_core.policy.critic_free import CriticFree
from rlhf_core.policy.objective import Objective
from rlhf_core.policy.ppo import PPO
from rlhf_core.policy.rejection import RejectionSampling
from rlhf_core.policy.rollout import RolloutSource
from rlhf_core.reward.ensemble import Ensemble


def make_objective(source: RolloutSource) -> Objective:
    settings = source.settings
    if settings.algorithm == "rejection-sampling":
        return RejectionSampling(source)
    if settings.algorithm != "ppo":
        return CriticFree(source)
    model = source.reward.model if isinstance(source.reward, ModelScorer) else None
    reward_model = model.models[0] if isinstance(model, Ensemble) else model
    critic = Critic.create(source.policy, reward_model, shared=not settings.has_separate_critic, lora=settings.lora)
    return PPO(source, critic)
