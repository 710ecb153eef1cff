"""Nothing is cut unless the user asks. What does not fit is left out and counted."""

import json

import pytest

import rlhf_core as rlhf
from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison, Message, Response, Vote
from rlhf_core.data.splits.sides import Split, SplitPrompt
from rlhf_core.errors import InputError
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_core.models.storage.source import read_notes
from rlhf_core.policy.algorithms import make_objective, sft
from rlhf_core.policy.objective import OfflineSource
from rlhf_core.policy.settings import OptimizeSettings, SftSettings
from rlhf_core.recipe import Recipe
from rlhf_core.rounds.lengths import fit_prompts
from rlhf_core.rounds.setup import Setup
from rlhf_core.runtime.reporter import SILENT
from tests import tiny

SYSTEM = Message("system", "red " * 20)
TOO_LONG = "old " * 200


def conversation(history, last):
    return (SYSTEM, Message("user", history), Message("assistant", "so"), Message("user", last))


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("roomy"), tiny.model(n_positions=4096))


def fitted(tmp_path, prompts, **policy):
    folder = str(tiny.save(tmp_path, tiny.model(), tiny.tokenizer(chat=True)))
    sections = {"prompts": {"source": "x"}, "reward": {"judge": {"kind": "json"}}, "optimize": {"max_new_tokens": 8}}
    recipe = Recipe(name="a", policy={"model": folder, **policy}, **sections)
    split = Split([SplitPrompt(prompt, side="train", family="", in_pool=True) for prompt in prompts])
    return fit_prompts(Setup(recipe), folder, split)


def test_prompts_that_leave_no_room_are_left_out_and_counted_and_many_stop_the_round(tmp_path, capsys):
    fitting = [*tiny.prompts(8), "old " * 110]
    assert [row.prompt for row in fitted(tmp_path, [TOO_LONG, *fitting]).pool("train")] == fitting
    assert "1 of 10 prompts, with an answer of 8 tokens, do not fit the 128 tokens" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"1 of 3 prompts.*too many to leave out"):
        fitted(tmp_path, [TOO_LONG, "a", "the"])


def test_a_cut_that_is_asked_for_keeps_the_system_message_and_the_last_turn(tmp_path, capsys):
    prompts = [conversation(TOO_LONG, "new film"), conversation("old", "a " * 30), conversation("old " * 9, "new film")]
    split = fitted(tmp_path, prompts, max_prompt_tokens=30)
    seen = [row.prompt for row in split.pool("train")]
    assert seen == [(SYSTEM, prompts[0][-1]), (SYSTEM, prompts[1][-1])]
    assert list(map(split.whole, seen)) == prompts[:2]
    said = capsys.readouterr().err
    assert "old turns from 2 prompt(s)" in said and "equal another" in said and "1 prompt(s) stay longer" in said


@pytest.mark.parametrize("algorithm", ["dpo", "kto"])
def test_offline_methods_learn_whole_answers_and_leave_out_what_does_not_fit(algorithm):
    def objective(too_long):
        texts = [(" so" * 50 + " good", " so" * 50 + " bad")] * 9 + [(TOO_LONG, " bad")] * too_long
        votes = [Comparison(str(row), tuple(map(Response, pair)), (Vote((0, 1)),)) for row, pair in enumerate(texts)]
        settings = OptimizeSettings(algorithm=algorithm, max_new_tokens=8)
        return make_objective(OfflineSource(tiny.policy(trainable=True), tiny.policy(), votes, settings, 0, SILENT))

    method = objective(too_long=1)
    exchanges = (
        method.exchanges[:-1] if algorithm == "kto" else [one for pair in method.examples for one in pair.exchanges]
    )
    assert [len(exchange.response) for exchange in exchanges] == [52] * 18
    with pytest.raises(InputError, match="too many to leave out"):
        objective(too_long=9)


def test_fine_tuning_learns_long_prompts_and_answers_whole(roomy, tmp_path, monkeypatch):
    learned = []
    monkeypatch.setattr(sft, "accumulate_likelihood", lambda _, __, exchanges: learned.extend(exchanges) or 1 / 0)
    rows = [AnsweredPrompt("old " * 1500, response=" good" * 1500)]
    tuning = sft.FineTuning(find_model(str(roomy)), Sampling(format="plain"), SftSettings(), rows, [], 0, tmp_path)
    with pytest.raises(ZeroDivisionError):
        tuning(tiny.cpu(), SILENT)
    assert (len(learned[0].prompt), len(learned[0].response)) == (1501, 1501)


def test_a_reward_model_reads_long_texts_whole_and_abstains_past_its_context(tmp_path):
    folder = tiny.save(tmp_path, tiny.classifier(n_positions=8192))
    starts = [f"{first} {'old ' * 5000}" for first in ("red", "blue")]
    red, blue, beyond = rlhf.load_reward(folder).score([*starts, "a"], [" good", " good", "so " * 9000])
    assert red != blue and beyond is None
    assert rlhf.load_reward(folder, max_length=64).score(["a"], ["so " * 9000]) != [None]


def test_reward_training_leaves_out_what_does_not_fit_and_stops_if_that_is_much(tmp_path, capsys):
    def train(too_long):
        prompts = [f"{TOO_LONG * (row < too_long)}{prompt}" for row, prompt in enumerate(tiny.prompts(60))]
        votes = [{"prompt": prompt, "chosen": " good", "rejected": " bad"} for prompt in prompts]
        rlhf.train_reward(votes, model=tiny.save(tmp_path / "base", tiny.model()), output=tmp_path / "reward")

    train(too_long=4)
    assert "comparisons do not fit the 128 tokens that the model reads, and are left out" in capsys.readouterr().err
    with pytest.raises(InputError, match="too many to leave out"):
        train(too_long=40)


def test_generating_reads_a_long_prompt_whole_even_from_a_policy_of_format_2(roomy):
    (roomy / "rlhf.json").write_text(json.dumps({"format": 2, "policy": {"max_prompt_tokens": 512}}))
    assert read_notes(roomy, "policy") == {"max_prompt_tokens": None}
    assert len(rlhf.load_policy(roomy)._policy.encode(["old " * 3000])[0]) == 3001
