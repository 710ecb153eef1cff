"""Ensembles, and the ways of training a reward model that make it harder to exploit."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from scipy.special import expit

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.errors import InputError
from rlhf_core.models.storage.finding import find_model
from rlhf_core.reward.calibration import calibrate, fit_temperature
from rlhf_core.reward.ensemble import Ensemble, combine, load_reward, member_folder, weigh
from rlhf_core.reward.losses import comparison_loss, pair_targets, plackett_luce_loss
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import Blend, RewardTraining
from rlhf_core.reward.training import train_reward_model
from tests import tiny
from tests.core.reward.test_reward_model import ANSWERS, PROMPTS, ranked


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return find_model(str(tiny.save(tmp_path_factory.mktemp("base"), tiny.model(initializer_range=0.05))))


def member(base, seed=0, heads=1):
    return RewardModel.from_base(base, Scoring("auto", 64, heads=heads), tiny.cpu(), seed)


def trained(base, folder, comparisons, heads=1, **settings):
    model = member(base, heads=heads)
    train_reward_model(model, comparisons, RewardTraining(learning_rate=3e-3, epochs=3, **settings), 0, folder)
    return model


def gap(model, first, second):
    prompts = tiny.prompts(20)
    return np.mean(model.raw_scores(prompts, [first] * 20)) - np.mean(model.raw_scores(prompts, [second] * 20))


@pytest.mark.parametrize(("rule", "reward"), [("mean", 3), ("min", 1), ("mean-std", 2), ("mean-variance", 1)])
def test_combining_members(rule, reward):
    blend = Blend(combine=rule, uncertainty_weight=0.5)
    assert combine(np.array([[1.0], [5.0]]), blend) == [reward]
    assert combine(np.array([[3.0]]), blend) == [3]  # one member has no doubt


def test_no_helpfulness_makes_up_for_an_answer_below_the_safety_floor():
    scores = {"helpful": np.array([1.0, 50.0]), "safe": np.array([-0.5, -1.5])}
    assert weigh(scores, Blend(criteria={"helpful": {"weight": 3}, "safe": {}})) == pytest.approx([0.625, 37.125])
    floored = Blend(criteria={"helpful": {}, "safe": {"weight": 0, "floor": -1, "penalty": 2}})
    assert weigh(scores, floored) == pytest.approx([1.0, -3.5])


def test_members_are_normalised_before_they_are_combined_and_reload_the_same(base, tmp_path):
    models = [member(base, 0), member(base, 1, heads=2)]
    models[0].divide_head(0.01)
    ensemble = Ensemble.of(models, Blend(combine="min"))
    ensemble.normalise(PROMPTS, ANSWERS)
    raw = ensemble.member_scores(PROMPTS, ANSWERS)
    normalised = (raw - raw.mean(1, keepdims=True)) / raw.std(1, keepdims=True)
    expected = (normalised.min(0) - normalised.min(0).mean()) / normalised.min(0).std()
    assert ensemble.disagreement(PROMPTS, ANSWERS) == pytest.approx(normalised.std(0))
    for index, model in enumerate(models):
        model.save(member_folder(tmp_path, index))
    ensemble.save_manifest(tmp_path)
    assert load_reward(find_model(str(tmp_path)), tiny.cpu()).rewards(PROMPTS, ANSWERS) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("options", [{"heads": 3}, {"loss": "plackett-luce"}, {"label_smoothing": 0.1}], ids=str)
def test_every_head_learns_a_ranking(base, tmp_path, options):
    model = trained(base, tmp_path, [ranked(p, " good", " red", " bad") for p in tiny.prompts(64)], **options)
    scores = model.member_scores(["the song is"] * 3, [" good", " red", " bad"])
    assert len(scores) == options.get("heads", 1) and (np.diff(scores) < 0).all()


def test_margin_and_smoothing_check_values():
    comparison = Comparison("a", (Response("x"), Response("y")), (Vote((1, 0), strength=2),))
    rewards, targets = torch.tensor([[0.0], [1.2]]), pair_targets(comparison, "xy")
    assert comparison_loss(rewards, targets, margin=0.5).item() == pytest.approx(0.598, abs=5e-4)  # Δ - margin = 0.2
    smoothed = -0.9 * math.log(expit(1.2)) - 0.1 * math.log(expit(-1.2))
    assert comparison_loss(rewards, targets, smoothing=0.1).item() == pytest.approx(smoothed)


def test_a_margin_without_strengths_is_refused(base, tmp_path):
    with pytest.raises(InputError, match="no vote has one"):
        trained(base, tmp_path, [ranked("a", " good", " bad")], margin=1)


def test_plackett_luce_is_a_distribution_over_rankings_and_the_pair_loss_for_two():
    rewards = torch.tensor([[0.3], [-1.0], [2.0], [0.7]])
    losses = [plackett_luce_loss(rewards, [ranks]).item() for ranks in itertools.permutations(range(4))]
    assert sum(math.exp(-3 * loss) for loss in losses) == pytest.approx(1)  # three choices make a ranking
    for ranks in [(0, 1, None, None), (1, None, 0, None), (None, 0, 0, None)]:
        targets = pair_targets(Comparison("a", tuple(map(Response, "wxyz")), (Vote(ranks),)), "wxyz")
        assert plackett_luce_loss(rewards, [ranks]).item() == pytest.approx(comparison_loss(rewards, targets).item())


@pytest.mark.long
def test_length_debiasing_keeps_the_content_and_drops_the_length(base, tmp_path):
    draw, votes = random.Random(0), []
    for prompt in tiny.prompts(500) * 3:
        texts = [" so" * draw.randint(0, 8) + draw.choice([" red", " old"]) for _ in range(2)]
        worth = [2 * math.log1p(len(text)) + 2 * ("red" in text) for text in texts]
        votes.append(ranked(prompt, *(texts if draw.random() < expit(worth[0] - worth[1]) else texts[::-1])))
    plain, debiased = (trained(base, tmp_path, votes, debias_length=flag) for flag in (False, True))
    pairs = [(" so" * (n + 5) + word, " so" * n + word) for n in range(4) for word in (" red", " old")]
    before, after = (np.mean([gap(model, *pair) for pair in pairs]) for model in (plain, debiased))
    assert abs(after) < before / 3
    assert gap(debiased, " so red", " so old") > 1


def test_the_fitted_temperature_is_the_one_that_made_the_votes():
    gaps = np.linspace(-6, 6, 50)
    assert fit_temperature(gaps, expit(gaps / 2.5)) == pytest.approx(2.5, rel=1e-4)
    assert fit_temperature(gaps, expit(-gaps)) is None


def test_calibrating_makes_a_gap_the_log_odds_of_unseen_votes(base, tmp_path):
    model = trained(base, tmp_path, [ranked(p, " good", " bad") for p in tiny.prompts(64)])
    noisy = [ranked(p, *[" good", " bad"][:: 1 if i % 4 else -1]) for i, p in enumerate(tiny.prompts(200))]
    assert calibrate(model, noisy[:20]) is None
    assert calibrate(model, noisy) > 1
    assert expit(gap(model, " good", " bad")) == pytest.approx(0.75, abs=0.03)
