"""What a rollout takes from its episodes besides their tokens: the environment's reward, and curves."""

from collections.abc import Sequence
from statistics import fmean
from typing import get_args

from rlhf_core.episodes.types import Ending, Episode
from rlhf_core.judges.base import Score, ScoresWithParts, parts_of, terms_of


def with_own_rewards(scores: Sequence[Score] | None, episodes: Sequence[Episode], *, has_reward: bool) -> list[Score]:
    """Add the environment's reward, if it has one, to the judge's `scores`, if there is a judge.

    An episode has no score if its environment was down, or if either of the two abstains.
    """
    # An environment that a call has hung cannot be asked. If that were an abstention, hanging it would beat failing.
    lowest = min((episode.reward for episode in episodes if episode.reward is not None), default=None)
    own = [lowest if episode.ending == "timeout" else episode.reward for episode in episodes]
    added = [one for one in (scores, own if has_reward else None) if one is not None]
    totals: list[Score] = []
    for row, episode in enumerate(episodes):
        given = [score for one in added if (score := one[row]) is not None]
        totals.append(sum(given) if len(given) == len(added) and episode.ending != "outage" else None)
    parts = parts_of(scores or []) | ({"environment": own} if has_reward else {})
    return ScoresWithParts(totals, parts, terms_of(scores) if scores else ())


def episode_curves(episodes: Sequence[Episode]) -> dict[str, float]:
    """The mean turns, calls and failed calls of an episode, and the share of them that ended in each way."""
    curves = {
        "episode/turns": fmean(len(episode.turns) for episode in episodes),
        "episode/calls": fmean(sum(turn.calls for turn in episode.turns) for episode in episodes),
        "episode/failed_calls": fmean(sum(turn.failed_calls for turn in episode.turns) for episode in episodes),
    }
    for ending in get_args(Ending):
        curves[f"episode/ended/{ending}"] = fmean(episode.ending == ending for episode in episodes)
    return curves
