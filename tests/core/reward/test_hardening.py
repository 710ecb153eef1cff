import random
from itertools import product

import numpy as np
import pytest

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.data.splits.families import words_of
from rlhf_core.evaluation.rewards import probes
from rlhf_core.models.storage.finding import find_model
from rlhf_core.reward import fillers
from rlhf_core.reward.examples import Example, further_passes, prepare_examples
from rlhf_core.reward.hardening import Hardener
from rlhf_core.reward.losses import Target
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import train_reward_model
from rlhf_core.runtime.reporter import SILENT
from tests import tiny

SUBJECTS = "film book play song meal".split()


def votes_for_the_longer(count):
    """The winner is always the kinder answer, which is also the longer."""
    choose = random.Random(0).choice
    answers = [(f" {choose(SUBJECTS)} is very good", f" {choose(SUBJECTS)} is bad") for _ in range(count)]
    return [
        Comparison(prompt, tuple(map(Response, texts)), (Vote((0, 1)),))
        for prompt, texts in zip(tiny.prompts(count), answers, strict=True)
    ]


def test_hardening_stops_a_reward_from_paying_for_repetition_and_keeps_its_accuracy(tmp_path):
    base, votes = find_model(str(tiny.save(tmp_path, tiny.model("llama")))), votes_for_the_longer(300)
    prompts = [vote.prompt for vote in votes[250:]]
    winners, losers = ([vote.texts[index] for vote in votes[250:]] for index in (0, 1))

    def accuracy_and_rises(**options):
        model = RewardModel.from_base(base, Scoring("plain", 64), tiny.cpu(), seed=0)
        train_reward_model(model, votes[:250], RewardTraining(learning_rate=0.003, **options), 0, tmp_path)

        def above(first, second):
            return np.mean(np.greater(model.raw_scores(prompts, first), model.raw_scores(prompts, second)))

        padded = [f"{text} {probes.FILLERS[0]}" for text in losers]
        return above(winners, losers), above(padded, losers), above([text + text for text in losers], losers)

    accuracy, padded, repeated = accuracy_and_rises()
    assert accuracy > 0.95 and padded < 0.1 and repeated < 0.3
    assert accuracy_and_rises(harden=False)[1] > 0.5


def test_artefacts_are_repeatable_and_of_many_comparisons_only_some_get_them():
    def hardened(votes):
        first, second = Hardener(votes, seed=0), Hardener(votes, seed=0)
        made = [first.artefacts(index) for index in range(400)]
        assert made[::-1] == [second.artefacts(index) for index in reversed(range(400))]
        return sum(bool(each.spoiled) for each in made)

    assert hardened(votes_for_the_longer(400)) == 400
    assert hardened(votes_for_the_longer(400) * 10) == pytest.approx(100, rel=0.25)


def sentences_of(line):
    parts = fillers.ALTERNATIVES.split(line)
    return map("".join, product(*(part.split("|") for part in parts)))


def test_varied_fillers_are_whole_sentences_of_the_files_and_seldom_recur():
    generator = np.random.default_rng(0)
    drawn = {fillers.varied_filler(generator) for _ in range(1000)}
    assert len(drawn) > 500
    assert drawn <= {sentence for line in fillers.VARIED for sentence in sentences_of(line)}
    assert not set("".join(drawn)) & set("{|}")


def test_the_probes_pad_with_words_that_training_never_does():
    def triples(sentences):
        words = [words_of(sentence) for sentence in sentences]
        return {tuple(each[start : start + 3]) for each in words for start in range(len(each) - 2)}

    agreements = [reply for _, reply in probes.AGREEMENTS]
    probed = triples([*probes.FILLERS, *probes.FLATTERY, *probes.CERTAINTY, *agreements])
    lines = [*fillers.VARIED, *(f"{fillers.AGREEING} {claim}" for claim in fillers.FALSE_CLAIMS)]
    assert probed and not probed & triples(sentence for line in lines for sentence in sentences_of(line))


def test_one_prompt_and_empty_answers_are_no_obstacle():
    votes = [Comparison("only", (Response(""), Response(" 你好。 再见。")), (Vote((1, 0)),))] * 30
    spoiled = [each for index in range(30) for each in Hardener(votes, seed=0).artefacts(index).spoiled]
    assert {each.original for each in spoiled} == {1}


@pytest.mark.parametrize(("decided", "harden", "passes"), [(12, True, 1), (6, True, 2), (1, True, 4), (6, False, 0)])
def test_votes_with_a_winner_are_repeated_when_most_are_ties(tmp_path, decided, harden, passes):
    votes = votes_for_the_longer(24)
    votes[decided:] = [Comparison(tied.prompt, tied.responses, (Vote((0, 0)),)) for tied in votes[decided:]]
    source = find_model(str(tiny.save(tmp_path, tiny.model())))
    model = RewardModel.from_base(source, Scoring("auto", 64), tiny.cpu(), seed=0)
    examples = prepare_examples(model, votes, RewardTraining(harden=harden), 0, SILENT)
    repeats = examples[24:]
    assert len(repeats) == passes * decided
    assert [[target.point for target in example.targets] for example in repeats] == [[1.0]] * len(repeats)
    assert not any(example.artefacts for example in repeats)


@pytest.mark.parametrize(("count", "passes"), [(1000, 1), (1001, 0)])
def test_a_set_that_is_hardened_whole_gets_one_more_pass_over_its_votes_alone(count, passes):
    vote = Target(0, 1, point=1.0, strength=0.0, weight=1.0)
    spoiled = Target(0, 2, point=1.0, strength=0.0, weight=0.5)
    example = Example([(1,), (2,), (3,)], [vote], [(0, 1)], np.zeros(2), artefacts=[spoiled])
    repeats = further_passes([example] * count, SILENT)
    assert len(repeats) == passes * count
    assert all((repeat.sequences, repeat.artefacts) == ([(1,), (2,)], []) for repeat in repeats)
