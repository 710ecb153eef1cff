"""How a recipe's `environment` bears on its other sections."""

from collections.abc import Mapping
from typing import Any

from rlhf_core.environments.settings import EnvironmentSettings, ReplayedUser
from rlhf_core.evaluation.rival_settings import AnyRival, LocalRival
from rlhf_core.evaluation.settings import GoldSettings
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.policy.settings import OptimizeSettings


def with_own_reward_by_default(recipe: dict[str, Any]) -> dict[str, Any]:
    """A recipe that has a class and no other source of reward learns from that class's `get_reward`."""
    environment, reward, preferences = (recipe.get(key) or {} for key in ("environment", "reward", "preferences"))
    if not all(isinstance(section, dict) for section in (environment, reward, preferences)):
        return recipe
    sources = [reward.get(key) for key in ("model", "from", "judge", "steps")]
    sources += [preferences.get("sources"), recipe.get("collect"), recipe.get("revise")]
    if any(sources) or not environment.get("factory"):
        return recipe
    return recipe | {"reward": reward | {"judge": {"kind": "environment"}}}


def require_playable(
    environment: EnvironmentSettings | None,
    gold: GoldSettings,
    optimize: OptimizeSettings,
    judges: Mapping[str, JudgeSettings],
) -> None:
    """Raise ValueError for a key that needs an environment and has none, or that cannot work with one."""
    for key, judge in judges.items():
        if judge.reads_own_reward and not (environment and environment.factory):
            raise ValueError(f"`{key}` is the environment's own reward. Give a class as `environment.factory`.")
    if environment is None:
        if gold.user:
            raise ValueError("`gold.user` replaces `environment.user`, and there is no `environment`. Add one.")
        return
    if optimize.overlap:
        raise ValueError("`optimize.overlap` does not work with an `environment`. Turn it off.")
    if isinstance(gold.user, ReplayedUser) and not isinstance(environment.user, ReplayedUser):
        raise ValueError("`gold.user` can replay a log only if `environment.user` does, which cuts it to its opening.")
    require_rivals_can_play(gold.rivals)


def require_rivals_can_play(rivals: Mapping[str, AnyRival]) -> None:
    for name, rival in rivals.items():
        if not isinstance(rival, LocalRival):
            raise ValueError(f"the rival {name} cannot play in an `environment`. Only a model that runs here can.")
