"""Win rates with length held equal, and ratings across several policies.

A family is a group of related prompts. Each interval here is a bootstrap that resamples whole families.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from rlhf_core.evaluation.statistics.intervals import Estimate, resampled_weights, wilson
from rlhf_core.reward.logistic import fit_logistic

RESAMPLES = 1000
# To hold length equal, each side must be at least as long as the other on this share of the prompts.
MIN_LENGTH_OVERLAP = 0.1
# A weak ridge keeps the slope at 0 when the lengths say nothing of it.
INTERCEPT_RIDGE = 1e-3
SLOPE_RIDGE = 0.1

MEAN_RATING = 1000
ELO_PER_LOG_ODDS = 400 / math.log(10)
# Each pair of players that met also shares this much of a tie, so that a clean sweep has a finite rating.
PRIOR_GAMES = 0.1


def length_controlled(won: Sequence[float], leads: Sequence[float], families: Sequence[Hashable]) -> Estimate | None:
    """Estimate the win rate at equal length: a logistic fit on tanh(lead / its deviation), read at 0.

    This follows Dubois et al. 2024. For each prompt, `won` is one side's share of the votes, and `leads` is how much
    longer that side's answer is. Returns None if one side is nearly always the longer: length and merit then cannot be
    told apart.
    """
    lead = np.asarray(leads, dtype=float)
    if min((lead >= 0).mean(), (lead <= 0).mean()) < MIN_LENGTH_OVERLAP:
        return None

    deviation = lead.std() or 1.0
    features = np.stack([np.ones(len(lead)), np.tanh(lead / deviation)], axis=1)
    ridge = np.array([INTERCEPT_RIDGE, SLOPE_RIDGE])
    coefficients = fit_logistic(features, np.asarray(won, dtype=float), _data_then_resamples(families), ridge)
    rates = expit(coefficients[:, 0])  # at a lead of 0, only the intercept is left

    rate = rates[0]
    low, high = np.quantile(rates[1:], [0.025, 0.975])
    # A clean sweep resamples to an interval of no width, so the interval is at least as wide as Wilson's.
    wilson_low, wilson_high = wilson(rate, len(lead), 0.05)
    return Estimate(
        value=float(rate),
        low=float(min(low, wilson_low)),
        high=float(max(high, wilson_high)),
        count=len(lead),
        families=len(set(families)),
    )


@dataclass(frozen=True)
class Game:
    """The result of policy `a` against policy `b` on one prompt."""

    a: str
    b: str
    point: float  # a's share of the votes: a tie is one half
    family: Hashable


@dataclass(frozen=True)
class Rating:
    """A rating on the Elo scale, with its 95% interval."""

    value: float
    low: float
    high: float


def fit_ratings(games: Sequence[Game]) -> dict[str, Rating]:
    """Fit Bradley-Terry ratings on the Elo scale with mean 1000, and return them by player, best first."""
    if not games:
        return {}
    players = sorted({game.a for game in games} | {game.b for game in games})
    pairs = list(dict.fromkeys((game.a, game.b) for game in games))

    # The log-odds that a beats b are strength[a] - strength[b], so a pair's features are +1 for a and -1 for b.
    one_hot = dict(zip(players, np.eye(len(players)), strict=True))
    features = np.array([one_hot[a] - one_hot[b] for a, b in pairs])
    played, won = _count_games(games, pairs)
    strengths = fit_logistic(features, won / played, played)
    elo = MEAN_RATING + ELO_PER_LOG_ODDS * (strengths - strengths.mean(axis=1, keepdims=True))

    ratings = elo[0]
    low, high = np.quantile(elo[1:], [0.025, 0.975], axis=0)
    best_first = np.argsort(-ratings, kind="stable")
    return {players[i]: Rating(float(ratings[i]), float(low[i]), float(high[i])) for i in best_first}


def _count_games(games: Sequence[Game], pairs: Sequence[tuple[str, str]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the games that each pair played, and the points that its first player won, priors included.

    Both are [1 + RESAMPLES, pairs]: the data itself, and then each bootstrap resample.
    """
    index_of_pair = {pair: index for index, pair in enumerate(pairs)}
    pair_of_game = [index_of_pair[game.a, game.b] for game in games]
    points = np.array([game.point for game in games])
    weight_rows = _data_then_resamples([game.family for game in games])
    played = np.array([np.bincount(pair_of_game, weights) for weights in weight_rows]) + PRIOR_GAMES
    won = np.array([np.bincount(pair_of_game, weights * points) for weights in weight_rows]) + PRIOR_GAMES / 2

    # A clean sweep resamples to itself, so each resample also gets wins and losses drawn from Jeffreys' prior.
    extra_wins, extra_losses = np.random.default_rng(0).gamma(0.5, size=(2, RESAMPLES, len(pairs)))
    played[1:] += extra_wins + extra_losses
    won[1:] += extra_wins
    return played, won


def _data_then_resamples(families: Sequence[Hashable]) -> np.ndarray:
    """Return [1 + RESAMPLES, items] weights: a row of ones for the data itself, and a row for each resample."""
    return np.vstack([np.ones(len(families)), resampled_weights(families, RESAMPLES)])
