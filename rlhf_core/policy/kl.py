"""The KL penalty's weight, and the limits at which training stops."""

from collections.abc import Mapping

from rlhf_core.policy.settings import KLSettings, OptimizeSettings


def next_beta(beta: float, kl: float, episodes: int, settings: KLSettings) -> float:
    """β·(1 + clip(KL/target - 1, ±0.2)·n/horizon) (Ziegler et al. 2019); β itself if there is no target."""
    if settings.target is None:
        return beta
    error = min(max(kl / settings.target - 1, -0.2), 0.2)
    return beta * (1 + error * min(1.0, episodes / settings.horizon))


def limit_reached(metrics: Mapping[str, float], settings: OptimizeSettings) -> str | None:
    if settings.kl_budget is not None and metrics.get("policy/kl_to_start", 0) >= settings.kl_budget:
        return f"the round's KL budget of {settings.kl_budget:g} is spent"
    if settings.max_kl is not None and metrics.get("policy/kl", 0) >= settings.max_kl:
        return f"KL from the original policy reached its cap of {settings.max_kl:g}"
    return None
