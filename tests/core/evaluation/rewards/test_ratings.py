"""Learning from lone thumbs: the reward model, how it is measured, and KTO."""

import math

import pytest
import torch

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rewards.accuracy import evaluate_scorer
from rlhf_core.judges.base import RankByScore
from rlhf_core.models.decoder import per_response
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.algorithms.kto.step import LossWeights, balanced_weights, kto_losses, rated_answers
from rlhf_core.policy.objective import OfflineSource
from rlhf_core.policy.settings import KtoSettings, OptimizeSettings
from rlhf_core.reward.losses import pair_targets, rating_loss
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import train_reward_model
from tests import tiny
from tests.core.policy import training


def rating(prompt, text, good):
    return Comparison(prompt, (Response(text),), (Vote((0,), good=good),))


def thumbs(count):
    """One answer to each prompt, and three in four are good."""
    return [
        rating(prompt, f" so very {'good' if index % 4 else 'bad'}{' red' * (index % 3)}", bool(index % 4))
        for index, prompt in enumerate(tiny.prompts(count))
    ]


def objective(comparisons, hardware=None, **options):
    settings = OptimizeSettings(**{"algorithm": "kto", "batch_size": 12, "learning_rate": 3e-3} | options)
    policy, reference = (tiny.policy(hardware=hardware, trainable=flag) for flag in (True, False))
    return make_objective(OfflineSource(policy, reference, comparisons, settings, seed=0))


def test_the_loss_on_a_rating_is_the_log_loss_of_its_reward():
    assert rating_loss(torch.tensor([[2.0]]), 1.0).item() == pytest.approx(math.log(1 + math.exp(-2)))
    assert rating_loss(torch.tensor([[2.0]]), 0.0).item() == pytest.approx(math.log(1 + math.exp(2)))


def test_a_vote_that_is_a_chance_is_learned_as_that_chance():
    comparison = Comparison("p", (Response("a"), Response("b")), (Vote((1, 0), confidence=0.91),))
    assert [target.point for target in pair_targets(comparison, "ab")] == pytest.approx([0.09])


@pytest.mark.parametrize("options", [{}, {"loss": "plackett-luce", "debias_length": True}])
def test_a_reward_model_learns_from_ratings_alone(tmp_path, options):
    base = find_model(str(tiny.save(tmp_path / "base", tiny.model(initializer_range=0.05))))
    model = RewardModel.from_base(base, Scoring("auto", 64), tiny.cpu(), seed=0)
    train_reward_model(model, thumbs(64), RewardTraining(learning_rate=3e-3, batch_size=4, **options), 0, tmp_path)
    good, bad = model.raw_scores(["old new"] * 2, [" so very good", " so very bad"])
    assert good > 0 > bad
    with pytest.raises(InputError, match="Every training rating is the same"):
        train_reward_model(model, thumbs(4)[1:], RewardTraining(), 0, tmp_path)


def test_ratings_are_measured_good_against_bad_and_a_constant_is_never_right():
    ratings = thumbs(40)
    families = range(40)
    accuracy = evaluate_scorer(training.Scoring(), ratings, families).accuracy
    assert (accuracy.value, accuracy.count, accuracy.families) == (1, 30, 10)
    assert evaluate_scorer(training.Scoring(lambda text: 1.0), ratings, families).accuracy.value == 0
    assert evaluate_scorer(RankByScore(training.Scoring(), "comparer"), ratings, families) is None


def test_ratings_that_already_gave_a_pair_count_once():
    pair = Comparison("p", (Response("good"), Response("bad")), (Vote((0, 1)),))
    both = [pair, rating("p", "good", True), rating("p", "bad", False)]
    assert evaluate_scorer(training.Scoring(), both, "ppp").accuracy.count == 1
    assert len(rated_answers(both)) == 2
    ranking = Comparison("q", tuple(map(Response, "abc")), (Vote((1, 0, 2)),))
    assert [(answer.text, answer.good) for answer in rated_answers([ranking])] == [("b", True), ("c", False)]


def test_kto_losses_are_the_papers():
    losses = kto_losses(torch.tensor([3.0, 3.0]), torch.tensor([True, False]), 1.0, 0.5, LossWeights(good=2.0, bad=3.0))
    assert losses.tolist() == pytest.approx([2 * 0.26894, 3 * 0.73106], abs=1e-4)  # sigmoid(1) is 0.73106


@pytest.mark.parametrize(("good", "bad"), [(90, 10), (10, 90), (50, 50), (55, 45)])
def test_the_default_weights_balance_good_and_bad(good, bad):
    weights = balanced_weights(good, bad, KtoSettings())
    assert 1 - 1e-9 <= weights.good * good / (weights.bad * bad) <= 4 / 3 + 1e-9
    assert balanced_weights(good, bad, KtoSettings(bad_weight=2)) == LossWeights(1, 2)


def test_kto_starts_at_one_half_and_moves_good_answers_up_and_bad_ones_down():
    kto = objective(thumbs(48), kto={"good_weight": 1})
    first = kto.step(1).metrics
    assert (first["policy/loss"], first["policy/kto_baseline"]) == pytest.approx((0.5, 0), abs=1e-5)
    for number in range(2, 20):
        kto.step(number)
    exchanges = [kto.policy.exchange("old new", text) for text in (" so very good", " so very bad")]
    good, bad = per_response(kto.decoder.log_probs(exchanges) - kto.reference.log_probs(exchanges), exchanges)
    assert good > max(bad, 0)


def test_ktos_gradient_does_not_depend_on_the_micro_batches():
    gradients = []
    for tokens in (16, 4096):
        kto = objective(thumbs(12), tiny.cpu(micro_batch_tokens=tokens))
        kto.accumulate_gradients(kto.exchanges, kto.is_good)
        gradients.append(torch.cat([weight.grad.flatten() for weight in kto.policy.model.parameters()]))
    assert gradients[0].norm() > 0
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_a_method_says_when_the_ratings_cannot_teach_it():
    with pytest.raises(InputError, match="3 good and 0 bad answers"):
        objective(thumbs(4)[1:])
    with pytest.raises(InputError, match=r"8 lone ratings\. Use `kto`"):
        objective(thumbs(8), algorithm="dpo")
