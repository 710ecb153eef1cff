"""The KL penalty's weight, and the limits on KL at which training stops."""

from rlhf_core.policy.settings import KLSettings, OptimizeSettings


def next_beta(beta: float, kl: float, episodes: int, settings: KLSettings) -> float:
    """Adapt the penalty's weight β towards the target KL, after a rollout of n episodes. With no target, β stays.

    The new weight is β·(1 + clip(KL/target - 1, ±0.2)·n/horizon) (Ziegler et al. 2019).
    """
    if settings.target is None:
        return beta
    error = min(max(kl / settings.target - 1, -0.2), 0.2)
    share_of_horizon = min(1.0, episodes / settings.horizon)
    return beta * (1 + error * share_of_horizon)


def kl_limit_reached(kl_to_original: float, kl_to_start: float, settings: OptimizeSettings) -> str | None:
    """Say which limit on KL the policy has reached, or return None. `kl_to_start` is from the round's first policy."""
    if settings.kl_budget is not None and kl_to_start >= settings.kl_budget:
        return f"the round's KL budget of {settings.kl_budget:g} is spent"
    if settings.max_kl is not None and kl_to_original >= settings.max_kl:
        return f"KL from the original policy reached its cap of {settings.max_kl:g}"
    return None
