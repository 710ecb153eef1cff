"""The guards: what they measure, on which answers, and that noise does not fail them."""

import random
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from rlhf_core.errors import InputError
from rlhf_core.evaluation.gold import GoldEvaluator
from rlhf_core.evaluation.guards import Answers, Traits, find_breaches
from rlhf_core.evaluation.settings import GoldSettings, GuardSettings
from rlhf_core.generation.loops import loops
from rlhf_core.generation.samples import Sample
from rlhf_core.models.encoding import Exchange
from rlhf_core.policy import greedy
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.greedy import accumulate_greedy_losses
from rlhf_core.policy.loop import train
from rlhf_core.runtime.reporter import SILENT
from tests import tiny
from tests.core.policy.training import ROWS, Scoring, make_ppo, make_validator


def answers(count=96, seed=0, change=lambda row, tokens: tokens, unfinished=(), fluency_loss=3.0, relevance=1.0):
    draw = random.Random(seed)
    tokens = [tuple(change(row, [draw.randrange(900) for _ in range(30)])) for row in range(count)]
    return Answers(
        texts=[""] * count,
        tokens=tokens,
        finished=[row not in unfinished for row in range(count)],
        fluency_losses=[draw.gauss(fluency_loss, 0.3) for _ in tokens],
        relevances=[draw.gauss(relevance, 0.3) for _ in tokens],
    )


def failed(candidate, original, **limits):
    breaches = find_breaches(candidate, original, range(len(original.texts)), GuardSettings(**limits))
    return [breach.key for breach in breaches if breach.is_clear]


def test_traits_by_hand():
    measured = {"fluency_losses": [1.0, 5.0], "relevances": [0.0, 1.0]}
    traits = Answers(texts=["", ""], tokens=[(1, 1, 1, 1, 1), (1, 2, 3)], finished=[False, True], **measured).traits
    assert vars(traits) == pytest.approx(vars(Traits(4, 3 / 6, (2 / 3) / 2, 0.5, 20 / 8, 0.5, 0.5)))


@pytest.mark.parametrize(
    ("guard", "candidate"),
    [
        ("min_length_ratio", answers(change=lambda row, tokens: tokens[:5])),
        ("max_length_ratio", answers(change=lambda row, tokens: tokens + tokens[::-1] + sorted(tokens))),
        ("min_diversity_ratio", answers(change=lambda row, tokens: range(30))),
        ("max_repetition_increase", answers(change=lambda row, tokens: tokens[:20] + tokens[:10])),
        ("max_looping_increase", answers(change=lambda row, tokens: tokens if row % 10 else tokens[:5] * 6)),
        ("max_unfinished_increase", answers(unfinished=range(40))),
        ("min_relevance_ratio", answers(relevance=0.3)),
        ("max_fluency_loss_increase", answers(fluency_loss=4.0)),
    ],
)
def test_each_fault_fails_its_own_guard_and_no_other(guard, candidate):
    assert failed(candidate, answers(seed=1)) == [guard]
    assert not failed(candidate, answers(seed=1), **{guard: None})


def test_a_guard_that_is_passed_by_noise_does_not_fail_and_the_same_excess_on_many_prompts_does():
    (near,) = find_breaches(answers(unfinished=range(10)), answers(seed=1), range(96), GuardSettings())
    assert (near.key, near.after, near.is_clear) == ("max_unfinished_increase", pytest.approx(0.104, abs=1e-3), False)
    assert not failed(answers(unfinished=range(13)), answers(seed=1))
    assert failed(answers(960, unfinished=range(130)), answers(960, seed=1)) == ["max_unfinished_increase"]


def test_wanting_longer_answers_lifts_only_the_default_limit_on_length():
    assert GoldSettings(allow_longer=True).guards_in_force == GuardSettings(max_length_ratio=None)
    assert GoldSettings(allow_longer=True, guards={"max_length_ratio": 3}).guards_in_force.max_length_ratio == 3


def with_a_favourite_word(bias, **sampling):
    """With a high `bias`, its greedy answers are one word over and over. A high temperature hides that."""
    policy = tiny.policy("llama", serving={"max_new_tokens": 24, **sampling})
    with torch.no_grad():
        policy.model.model.embed_tokens.weight[:, 0] = 0.3
        policy.model.lm_head.weight[6, 0] += bias
    return policy


def test_loops_that_only_greedy_answers_have_fail_a_policy_that_is_served_by_sampling():
    original, candidate = (with_a_favourite_word(bias, temperature=1000, top_k=0) for bias in (0, 50))
    only_loops = GuardSettings(**tiny.NO_GUARDS | {"max_repetition_increase": 0.02})
    evaluator = GoldEvaluator(ROWS, Scoring(), original, only_loops)
    failures = evaluator.failures(evaluator.assess(candidate, 0), evaluator.assess(original, 1))
    assert [failure.partition(" went")[0] for failure in failures] == ["in greedy answers, repetition"]


def test_validation_fails_a_checkpoint_that_loops_more_than_the_champion_it_began_as(tmp_path):
    ppo = make_ppo("llama", steps=1)
    looping = with_a_favourite_word(50)
    ppo.policy.model.load_state_dict(looping.model.state_dict())
    champion = with_a_favourite_word(0, repetition_penalty=100)
    evaluator = GoldEvaluator(
        ROWS, Scoring(), looping, GuardSettings(**tiny.NO_GUARDS | {"max_looping_increase": 0.02})
    )
    validator = replace(make_validator(ppo), evaluator=evaluator, start=champion)

    before, after = train(ppo, ppo.settings, validator, Checkpoints(tmp_path), SILENT).evaluations
    assert before.failures == []
    assert [failure.partition(" went")[0] for failure in after.failures] == ["against the champion, looping"]


def test_relevance_is_the_gain_in_likelihood_from_the_own_prompt_and_kl_is_from_samples():
    original, other = tiny.policy("llama"), tiny.policy("llama", seed=1)
    evaluator = GoldEvaluator(ROWS, Scoring(), original, GuardSettings())
    own = evaluator.assess(original, 0)
    first, second = original.encode([row.prompt for row in ROWS[:2]])
    after = [original.decoder.log_probs([Exchange(prompt, own.tokens[0])]).mean() for prompt in (first, second)]
    assert own.relevances[0] == pytest.approx(float(after[0] - after[1]), abs=1e-4)

    ignoring = evaluator.assess(other, 0)
    assert any("min_relevance_ratio" in failure for failure in evaluator.failures(ignoring, own))
    samples = tiny.replies(other, [row.prompt for row in ROWS], 0)
    log_ratios = [sample.log_probs.sum() - original.decoder.log_probs([sample.exchange]).sum() for sample in samples]
    assert ignoring.kl == pytest.approx(float(sum(log_ratios)) / len(ROWS), abs=1e-3)


def test_training_with_the_loop_penalty_takes_loops_out_of_greedy_answers(tmp_path):
    def greedy_loops(loop_penalty):
        ppo = make_ppo(algorithm="rloo", steps=12, loop_penalty=loop_penalty)
        ppo.policy.serving_limit = 24
        train(ppo, ppo.settings, None, Checkpoints(tmp_path / str(loop_penalty)))
        return sum(
            loops(answer.exchange.response)
            for answer in tiny.replies(ppo.policy, [row.prompt for row in ROWS], 0, mode="served")
        )

    assert greedy_loops(0) > 0.8 * len(ROWS)
    assert greedy_loops(30) < 0.4 * len(ROWS)


def test_only_a_loop_is_penalised_and_not_a_table_or_the_working_before_it():
    def sample(response, finished):
        return Sample(Exchange((1,), tuple(response)), finished, *torch.zeros(3, len(response)))

    table = [token for row in range(12) for token in (*range(10), 100 + row)]
    assert loops(table)
    assert not greedy._is_stuck(sample(table, finished=True))

    working = [token for line in range(1, 21) for token in (*range(5), *range(100 * line, 100 * line + 20))]
    answer = working + [7, 8, 9] * 30
    assert greedy._is_stuck(sample(answer, finished=False))
    assert sum(greedy._repeats(answer)[: len(working)]) > 30
    assert sum(greedy._repeats_in_loop(answer)[: len(working)]) < 5


def test_a_reward_that_scores_nothing_stops_training():
    with pytest.raises(InputError, match="none of the first 16 answers"):
        make_ppo(reward=Scoring(lambda text: None)).step(1)


def endless_chat(loop_penalty, **options):
    """RLOO on a chat model of whose greedy answers two in five neither end nor, in so few tokens, loop."""
    penalties = {"loop_penalty": loop_penalty, "unfinished_penalty": 0}
    ppo = make_ppo("qwen2", chat=True, algorithm="rloo", max_new_tokens=3, **penalties, **options)
    ppo.policy.serving_limit = 8
    return ppo


@pytest.mark.long
def test_training_on_openings_still_teaches_greedy_answers_to_end(tmp_path):
    """One run's share varies from 0.7 to 1 with its seed, and with the processor's rounding. So it takes the mean."""

    def share_that_end(loop_penalty, seed):
        ppo = endless_chat(loop_penalty, seed=seed, steps=24, batch_size=32, learning_rate=1e-3)
        train(ppo, ppo.settings, None, Checkpoints(tmp_path / f"{loop_penalty}-{seed}"))
        answers = tiny.replies(ppo.policy, [row.prompt for row in ROWS], 0, mode="served")
        return fmean(answer.finished for answer in answers)

    assert share_that_end(0, seed=0) < 0.3
    assert fmean(share_that_end(300, seed) for seed in range(6)) > 0.7


def test_no_end_is_taught_in_reasoning_or_at_the_contexts_end_or_before_a_limit_that_is_far_off(monkeypatch):
    ppo = endless_chat(loop_penalty=1)

    def share_taught():
        samples = greedy.greedy_samples(ppo.policy, [row.prompt for row in ROWS])
        metrics = accumulate_greedy_losses(ppo.policy, ppo.source.anchors.original, ppo.optimiser, samples, 1.0)
        return metrics["policy/greedy_run_on"]

    assert share_taught() > 0.3
    with monkeypatch.context() as patch:
        patch.setattr(ppo.policy, "response_text", lambda exchange: "<think>\nLet me see")
        assert share_taught() == 0
    with monkeypatch.context() as patch:
        patch.setattr(ppo.policy, "serving_limit", 500)
        patch.setattr(ppo.policy, "context", 20)
        assert share_taught() == 0
    monkeypatch.setattr(greedy, "USUAL_ANSWER_TOKENS", 3)
    assert share_taught() == 0


def test_an_end_that_the_reward_never_sees_is_held_to_the_originals_chance():
    ppo = endless_chat(loop_penalty=1)
    ended = [Exchange((1, 8, 9), (10, 11, 12, 13, ppo.policy.closing_token))]
    (held,) = greedy._ends_to_hold(ppo.source.anchors.original, ended)

    def chance_after_learning(end, steps):
        for _ in range(steps):
            greedy._teach_ends(ppo.policy, ppo.optimiser, [end], factor=1.0)
            ppo.optimiser.step(1.0)
        return float(ppo.policy.decoder.log_probs(ended)[-1].exp())

    assert chance_after_learning(held._replace(chance=1.0), steps=8) > held.chance + 0.3
    assert chance_after_learning(held, steps=60) == pytest.approx(held.chance, abs=0.05)


@pytest.mark.parametrize("head_is_exact", [True, False])
def test_the_chance_of_ending_at_each_place_is_that_of_plain_transformers(head_is_exact):
    policy = tiny.policy()
    if not head_is_exact:
        policy.decoder.head_is_exact = False
        policy.decoder.model = tiny.model()
    exchange = Exchange((1, 8, 9), (10, 11, 12))
    expected = tiny.model()(torch.tensor([exchange.inputs])).logits[0, 2:].log_softmax(-1)[:, 2]
    torch.testing.assert_close(policy.decoder.log_probs([exchange], instead=2), expected, atol=1e-4, rtol=0)
