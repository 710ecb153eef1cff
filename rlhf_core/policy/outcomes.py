"""The curves that say how a step's episodes went."""

from collections.abc import Sequence
from statistics import fmean
from typing import get_args

from rlhf_core.data.transcripts import Ending
from rlhf_core.episodes.types import Episode


def episode_curves(episodes: Sequence[Episode]) -> dict[str, float]:
    """The mean turns, calls and failed calls of an episode, its own reward, and the share that ended in each way."""
    curves = {
        "episode/turns": fmean(len(episode.turns) for episode in episodes),
        "episode/calls": fmean(sum(turn.calls for turn in episode.turns) for episode in episodes),
        "episode/failed_calls": fmean(sum(turn.failed_calls for turn in episode.turns) for episode in episodes),
    }
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    if rewards:
        curves["episode/reward"] = fmean(rewards)
        curves["episode/success"] = fmean(reward > 0 for reward in rewards)
    for ending in get_args(Ending):
        curves[f"episode/ended/{ending}"] = fmean(episode.ending == ending for episode in episodes)
    return curves
