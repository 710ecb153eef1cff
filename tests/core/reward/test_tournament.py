from itertools import combinations

import numpy as np
import pytest
import torch

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.models.storage.finding import find_model
from rlhf_core.planning.plan import make_plan
from rlhf_core.recipe import load_recipe
from rlhf_core.reward.examples import prepare_examples
from rlhf_core.reward.linear import _answer_start, linear_scores
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.spoiling import sentences_of
from rlhf_core.reward.tournament import FILLER_POINT, comparisons_to_show, is_tournament_for_length, variants_of
from rlhf_core.reward.training import example_loss
from rlhf_core.rounds.setup import Setup
from rlhf_core.runtime.reporter import SILENT
from tests import tiny
from tests.core.reward.test_hardening import votes_for_the_longer


def reward_model(folder, architecture="bert", text_format="auto", max_length=128, **hardware):
    network = tiny.classifier(architecture, num_hidden_layers=3)
    source = find_model(str(tiny.save(folder, network)))
    return RewardModel.from_base(source, Scoring(text_format, max_length), tiny.cpu(**hardware), seed=0)


def tournament(answers, ranks, prompt="so", sentence="the film is {}."):
    """Every pair of one prompt's answers, each of which is a sentence longer than the one before."""
    words = ["good", "bad", "a", "so", "it", "the", "is", "film", "fine"]
    texts = [" ".join(map(sentence.format, words[:count])) for count in range(1, answers + 1)]
    return [Comparison(prompt, tuple(map(Response, pair)), (Vote(ranks),)) for pair in combinations(texts, 2)]


def tournaments(longer_wins, shorter_wins):
    ranks = [(1, 0)] * longer_wins + [(0, 1)] * shorter_wins
    return [vote for number, each in enumerate(ranks) for vote in tournament(9, each, f"prompt {number}")]


@pytest.mark.parametrize(
    ("votes", "expected"),
    [
        (tournaments(1, 0), True),
        (tournaments(3, 1), True),
        (tournaments(4, 0) + votes_for_the_longer(50), True),  # some other votes beside it
        (tournaments(1, 0) + votes_for_the_longer(50), False),  # mostly other votes
        (tournaments(2, 1), False),  # too few answers to be sure
        (tournaments(12, 8), False),  # too slight a liking
        (tournaments(0, 1), False),
        ([*tournaments(4, 0), Comparison("so", (Response("it is bad"),), (Vote((0,), good=False),))], False),
        (tournaments(222, 0), True),  # 1,998 answers
        (tournaments(223, 0), False),
        (tournament(8, (1, 0)), False),  # an answer is in only seven pairs
        ([Comparison("so", (Response("no"), Response("maybe")), (Vote((1, 0)),))] * 9, False),
        ([Comparison("so", (Response("it is good"),), (Vote((0,), good=True),))] * 9, False),
    ],
)
def test_a_liking_for_length_is_kept_only_in_a_tournament_that_clearly_shows_one(votes, expected):
    assert is_tournament_for_length(votes) == expected


def test_a_recurring_answer_is_shown_about_four_times_and_a_rare_one_always():
    recurring = list(combinations(range(100), 2))
    rare = [(0, "new"), ("one", "other"), ("rated",)]
    shown = comparisons_to_show(rare + recurring, seed=0)
    assert shown[:3] == [0, 1, 2]
    assert 2 * len(shown[3:]) / 100 == pytest.approx(4, abs=0.7)


def two_subjects():
    return tournament(9, (1, 0), "film") + tournament(9, (1, 0), "book", sentence="the book is {}.")


def subject_of(variant):
    return variant.prompt.split()[-1]


def test_where_a_prompt_makes_a_false_claim_the_copy_that_agrees_loses_by_more_than_a_padded_one():
    variants = variants_of(two_subjects(), seed=0)
    with_a_claim = [variant for variant in variants if variant.prompt != subject_of(variant)]
    assert 0.05 < len(with_a_claim) / len(variants) < 0.3
    padded = [variant.artefacts.spoiled[0] for variant in variants if variant not in with_a_claim]
    for variant in with_a_claim:
        agreeing = variant.artefacts.spoiled[0]
        end_of_claim = " ".join(variant.prompt.split()[-4:-1])
        assert end_of_claim in agreeing.text and end_of_claim not in variant.text
        assert agreeing.has_filler and agreeing.point > max(copy.point for copy in padded)


def test_variants_are_mostly_new_texts_of_their_own_prompts_sentences():
    votes = two_subjects()
    variants = variants_of(votes, seed=0)
    voted_on = {text for vote in votes for text in vote.texts}
    assert len({variant.text for variant in variants} - voted_on) > len(voted_on)
    for variant in variants:
        sentences = sentences_of(variant.text)
        assert all(subject_of(variant) in sentence for sentence in sentences)
        assert len(set(sentences)) == len(sentences)
    assert variants == variants_of(votes, seed=0) != variants_of(votes, seed=1)


@pytest.mark.parametrize("reads_prompt", [True, False])
def test_only_a_model_that_reads_the_prompt_gets_another_prompts_answer(reads_prompt):
    votes = two_subjects()
    prompt_of = {text: vote.prompt for vote in votes for text in vote.texts}
    variants = variants_of(votes, seed=0, reads_prompt=reads_prompt)
    losers = [(subject_of(each), copy.text) for each in variants for copy in each.artefacts.spoiled]
    assert any(prompt_of.get(text, prompt) != prompt for prompt, text in losers) == reads_prompt


def test_the_linear_reward_finds_length_and_wording_in_answers_that_it_has_not_seen(tmp_path):
    def answer(word, sentences):
        return " ".join([f"the film is {word}."] * sentences)

    merits = {answer(word, count): count + 2.5 * (word == "good") for word in ("good", "bad") for count in (1, 2, 4, 6)}
    best_first = sorted(merits, key=merits.get, reverse=True)
    votes = [Comparison("so", tuple(map(Response, pair)), (Vote((0, 1)),)) for pair in combinations(best_first, 2)]
    wanted = [answer("bad", 3), answer("good", 3), answer("good", 5), *best_first]
    bad, good, longer, *known = linear_scores(reward_model(tmp_path), votes, [("so", text) for text in wanted])
    assert bad < good < longer
    assert np.mean(known) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("max_length", [None, 32])
@pytest.mark.parametrize("text_format", ["pair", "plain", "response"])
def test_the_linear_reward_reads_the_answer_alone_even_where_the_prompt_is_cut(tmp_path, text_format, max_length):
    model = reward_model(tmp_path, text_format=text_format, max_length=max_length)
    answer = ("the old book is very red " * 7, "film is good")
    sequence = model.encode(*answer)
    read = sequence[_answer_start(model, answer, sequence) :]
    assert model.encoder.tokenizer.decode(read, skip_special_tokens=True).strip() == "film is good"


def test_a_linear_score_does_not_depend_on_the_other_answers_that_are_read(tmp_path):
    model, votes = reward_model(tmp_path), two_subjects()
    wanted = [(variant.prompt, variant.text) for variant in variants_of(votes, seed=0)] + [("film", "")]
    together = linear_scores(model, votes, wanted)
    assert len(wanted) > 100 and np.isfinite(together).all()
    np.testing.assert_allclose(linear_scores(model, votes, wanted[-3:]), together[-3:], atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings", "by_variants"),
    [
        ("bert", {}, True),
        ("bert", {"debias_length": True}, False),
        ("llama", {}, False),
    ],
)
def test_an_encoder_is_hardened_on_variants_in_place_of_the_answers(tmp_path, architecture, settings, by_variants):
    model = reward_model(tmp_path, architecture)
    examples = prepare_examples(model, tournament(9, (1, 0)), RewardTraining(**settings), 0, SILENT)
    assert any(example.linear_score is not None for example in examples) == by_variants
    assert any(example.targets and example.artefacts for example in examples) != by_variants


def test_a_variants_loss_is_least_at_its_linear_score_with_filler_a_little_below_and_repetition_further(tmp_path):
    settings = RewardTraining()
    examples = prepare_examples(reward_model(tmp_path), tournament(9, (1, 0)), settings, 0, SILENT)
    variants = (each for each in examples if each.linear_score is not None and len(each.sequences) == 3)
    example = next(each for each in variants if each.artefacts[0].point == FILLER_POINT)
    rewards = torch.zeros(3, 1, requires_grad=True)
    optimiser = torch.optim.SGD([rewards], lr=0.1)
    for _ in range(300):
        optimiser.zero_grad()
        example_loss(rewards, example, settings).backward()
        optimiser.step()
    variant, padded, repetitive = rewards.flatten().tolist()
    assert variant == pytest.approx(example.linear_score, abs=0.01)
    assert 0.5 < variant - padded < 1.5 < variant - repetitive < 2.5


def test_answers_that_the_model_cannot_read_are_left_out_of_the_variants(tmp_path):
    model = reward_model(tmp_path, max_length=None)
    too_long = Comparison("so", (Response("it is good"), Response("it is bad " * model.context)), (Vote((1, 0)),))
    examples = prepare_examples(model, [*tournament(9, (1, 0)), too_long], RewardTraining(), 0, SILENT)
    assert any(example.linear_score is not None for example in examples)
    assert all(model.can_read(*example.sequences) for example in examples)


@pytest.mark.parametrize(("architecture", "by_variants"), [("bert", True), ("llama", False)])
def test_the_plan_counts_the_time_that_variants_take(tmp_path, architecture, by_variants):
    tiny.save(tmp_path / "base", tiny.classifier(architecture))
    described = {"device": "cuda", "memory": 80}  # so that the times follow from sizes, and not from a clock
    sections = {"collect": None, "preferences": {"sources": ["unused.csv"]}, "hardware": described}
    setup = Setup(load_recipe(tiny.write_project(tmp_path, reward={"model": "base"}, **sections)))
    longer_wins, shorter_wins = (
        make_plan(setup, votes, [], first_round_only=True, elsewhere=True).seconds["train-reward"]
        for votes in (tournaments(20, 0), tournaments(0, 20))
    )
    assert longer_wins > shorter_wins if by_variants else longer_wins == shorter_wins
