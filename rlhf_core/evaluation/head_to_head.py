"""Win rates with length held equal, and ratings across several policies."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from rlhf_core.evaluation.intervals import Estimate, resampled_weights, wilson
from rlhf_core.logistic import fit_logistic

RESAMPLES = 1000
LEAST_OVERLAP = 0.1
ELO = 400 / math.log(10)
# Each pair of players that met also shares this much of a tie, so that a clean sweep has a finite rating.
PRIOR_GAMES = 0.1


def length_controlled(won: Sequence[float], leads: Sequence[float], families: Sequence[Hashable]) -> Estimate | None:
    """The win rate at equal length: a logistic fit on tanh(lead / its deviation), read at 0 (Dubois et al. 2024).

    `leads` are the differences in length. A weak ridge keeps the slope at 0 when they say nothing of it.
    None if one side is nearly always the longer: length and merit then cannot be told apart.
    """
    lead = np.asarray(leads, dtype=float)
    if min((lead >= 0).mean(), (lead <= 0).mean()) < LEAST_OVERLAP:
        return None
    features = np.stack([np.ones(len(lead)), np.tanh(lead / (lead.std() or 1.0))], 1)
    weights = np.vstack([np.ones(len(lead)), resampled_weights(families, RESAMPLES)])
    rates = expit(fit_logistic(features, np.asarray(won, dtype=float), weights, np.array([1e-3, 0.1]))[:, 0])
    low, high = np.quantile(rates[1:], [0.025, 0.975])
    floor, ceiling = wilson(rates[0], len(lead), 0.05)
    return Estimate(float(rates[0]), float(min(low, floor)), float(max(high, ceiling)), len(lead), len(set(families)))


@dataclass(frozen=True)
class Game:
    a: str
    b: str
    point: float  # a's: a tie is one half
    family: Hashable


@dataclass(frozen=True)
class Rating:
    value: float
    low: float
    high: float


def fit_ratings(games: Sequence[Game]) -> dict[str, Rating]:
    """Bradley-Terry on the Elo scale with mean 1000, best first. Intervals are a bootstrap over prompt families."""
    if not games:
        return {}
    players = sorted({name for game in games for name in (game.a, game.b)})
    pairs = {pair: row for row, pair in enumerate(dict.fromkeys((game.a, game.b) for game in games))}
    sides = np.eye(len(players))
    features = np.array([sides[players.index(a)] - sides[players.index(b)] for a, b in pairs])
    rows, points = [pairs[game.a, game.b] for game in games], np.array([game.point for game in games])
    weights = np.vstack([np.ones(len(games)), resampled_weights([game.family for game in games], RESAMPLES)])
    played = np.array([np.bincount(rows, own) for own in weights]) + PRIOR_GAMES
    won = np.array([np.bincount(rows, own * points) for own in weights]) + PRIOR_GAMES / 2
    # A clean sweep resamples to itself, so each resample also gets wins and losses drawn from Jeffreys' prior.
    luck = np.random.default_rng(0).gamma(0.5, size=(2, RESAMPLES, len(pairs)))
    played[1:] += luck.sum(0)
    won[1:] += luck[0]
    strengths = fit_logistic(features, won / played, played)
    elo = 1000 + ELO * (strengths - strengths.mean(1, keepdims=True))
    low, high = np.quantile(elo[1:], [0.025, 0.975], 0)
    order = np.argsort(-elo[0], kind="stable")
    return {players[i]: Rating(float(elo[0, i]), float(low[i]), float(high[i])) for i in order}
