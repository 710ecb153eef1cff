"""Sums of judges, rubrics, and what every judge sees of a reasoning model's reply."""

import json
import re

import pytest
from pydantic import TypeAdapter, ValidationError

from rlhf_core.data.records import PromptRow
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.judges.llm.kinds import load_asker
from rlhf_core.judges.llm.questions import read_ticks
from rlhf_core.judges.llm.revision import revise
from rlhf_core.judges.llm_settings import ReviseSettings
from rlhf_core.judges.registry import check_judge, identify_judge, load_judge
from rlhf_core.judges.settings import Automatic
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.models.storage.finding import find_model
from rlhf_core.reward.model import RewardModel
from tests import tiny
from tests.core.judges.scripted import one_answer, scripted_server

CONTEXT = JudgeContext(ModelCatalog(), tiny.cpu())


@pytest.fixture
def server():
    with scripted_server() as running:
        yield running


def settings(**keys):
    return TypeAdapter(Automatic).validate_python(keys)


def scores(keys, *responses, **row):
    return load_judge(settings(**keys), CONTEXT).score([Request("the film", responses, row)])


def function(tmp_path, body):
    (tmp_path / "judge.py").write_text(f"def score(prompts, responses):\n    return {body}\n")
    return {"kind": "function", "function": f"{tmp_path}/judge.py:score"}


def ticks_words(question):
    """Each criterion is a word, which the answer must contain."""
    answer = re.search(r"<(answer-\w+)>\n(.*?)\n</\1>", question, re.DOTALL)[2]
    criteria = re.findall(r"^(\d+)\. (\w+)$", question, re.MULTILINE)
    return "\n".join(f"**{number}:** {'Yes' if word in answer else 'No'}" for number, word in criteria)


def test_a_checker_reads_the_answer_and_unclosed_reasoning_is_none():
    replies = [
        "<think>\nIs it \\boxed{12}? No.\n</think>\n\nIt is 13.",
        "<think>\nThe answer is 13? No.\n</think>\n\nIt is 12.",
        "<think>\nIt might be 12",
        "<|channel|>analysis<|message|>13<|end|><|start|>assistant<|channel|>final<|message|>12",
    ]
    assert scores({"kind": "math"}, *replies, answer="12") == [0, 1, 0, 1]
    assert scores({"kind": "json"}, '<think>\nOne key.\n</think>\n\n{"a": 1}', '{"a": 1}') == [1, 1]


def test_a_judge_sees_the_reasoning_only_if_it_asks(tmp_path):
    reply = "<think>\nsecret\n</think>\n\nHello"
    keys = function(tmp_path, "['secret' in text for text in responses]")
    assert (scores(keys, reply), scores(keys | {"sees_reasoning": True}, reply)) == ([0], [1])
    identities = {identify_judge(settings(**keys, sees_reasoning=flag), ModelCatalog()).identity for flag in (0, 1)}
    assert len(identities) == 2
    assert scores({"kind": "regex", "pattern": "(?s)<think>.+</think>"}, reply, "Hello") == [1, 0]


def test_a_function_that_looks_for_reasoning_gets_it_unless_told_otherwise(tmp_path):
    reply = "<think>\nHmm.\n</think>\n\nHello"
    keys = function(tmp_path, "['</think>' in text for text in responses]")
    assert (scores(keys, reply), scores(keys | {"sees_reasoning": False}, reply)) == ([1], [0])


def test_a_reward_model_reads_the_answer_unless_it_was_trained_on_whole_replies(tmp_path):
    folder = tiny.save(tmp_path / "model", tiny.classifier())
    replies = ("<think> bad </think> good", "good")
    assert len(set(scores({"kind": "model", "model": str(folder)}, *replies))) == 1
    assert len(set(scores({"kind": "model", "model": str(folder), "sees_reasoning": True}, *replies))) == 2
    (folder / "rlhf.json").write_text(json.dumps({"format": 1, "reward": {"format": "plain", "max_length": 64}}))
    assert RewardModel.load(find_model(str(folder)), tiny.cpu()).scoring.sees_reasoning


def test_the_reviser_rewrites_the_answer_and_the_reasoning_stays(server):
    server.reply = one_answer
    keys = ReviseSettings(model="m", base_url=server.url, principles=("Be kind.",))
    requests = [Request("p", ("<think>\nsecret\n</think>\n\nso bad",)), Request("q", ("<think>\nsecret",))]
    (revision,) = revise(requests, keys, load_asker(keys, CONTEXT), seed=0)
    assert revision.text == "<think>\nsecret\n</think>\n\nso good"
    assert "secret" not in str(server.seen)


def test_the_reviser_takes_no_more_prompts_than_it_can_finish():
    keys = {"model": "m", "base_url": "http://localhost/v1", "principles": ["Be kind."], "revisions": 2}
    assert ReviseSettings(**keys, max_calls=20).affordable_prompts == 4
    with pytest.raises(ValidationError, match="buys no revision"):
        ReviseSettings(**keys, max_calls=4)


def test_a_sum_weighs_its_parts_and_names_them(tmp_path):
    parts = {
        "right": {"judge": {"kind": "math"}, "weight": 2},
        "style": {"judge": function(tmp_path, "{'length': [len(text) for text in responses]}"), "weight": -0.5},
    }
    result = scores({"kind": "sum", "parts": parts}, "12", "It is 3", answer="12")
    assert result == [2 - 1, 0 - 3.5]
    assert result.parts == {"right": [1, 0], "style": [2, 7], "style/length": [2, 7]}
    with pytest.raises(InputError, match="has no `answer`"):
        check_judge(settings(kind="sum", parts=parts), [PromptRow("p")])


def test_a_sum_is_another_judge_when_a_weight_or_a_part_changes(tmp_path):
    def identity(weight, body):
        parts = {"only": {"judge": function(tmp_path, body), "weight": weight}}
        return identify_judge(settings(kind="sum", parts=parts), ModelCatalog()).identity

    assert len({identity(1, "[1]"), identity(2, "[1]"), identity(1, "[2]"), identity(1, "[1]")}) == 3


def test_a_part_must_give_scores():
    with pytest.raises(ValidationError, match="only compares"):
        settings(kind="sum", parts={"taste": {"judge": {"kind": "llm", "model": "m"}}})


@pytest.mark.parametrize(
    "own",
    [
        ["blue"],
        "blue\n",
        '[{"criterion": "blue", "points": 1}]',
        [{"title": "Colour", "description": "blue", "weight": 1}],
    ],
)
def test_a_rubric_earns_the_weight_of_the_criteria_that_are_met(server, own):
    server.reply = ticks_words
    criteria = ["red", {"text": "good", "weight": 2}, {"text": "bad", "weight": -1}]
    keys = {"kind": "rubric", "model": "m", "base_url": server.url, "criteria": criteria, "column": "own"}
    result = scores(keys, "red good blue", "good bad", "old", own=own)
    assert result == [1, 0.25, 0]
    assert result.parts["criterion_3"] == [0, 1, 0]


def test_a_rubric_gives_an_unreadable_reply_no_score_and_refuses_a_row_without_criteria(server):
    server.reply = lambda question: "I would rather not say."
    keys = {"kind": "rubric", "model": "m", "base_url": server.url}
    assert scores(keys | {"criteria": ["red", {"text": "bad", "weight": -2}]}, "unheard of") == [None]
    with pytest.raises(InputError, match="it has no `own`"):
        check_judge(settings(**keys, column="own"), [PromptRow("p", {"other": 1})])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Reasons.\n1: yes\n2: no", [True, False]),
        ("- Criterion 1: No.\n- Criterion 2: Yes.", [False, True]),
        ("The answer says '1: yes 2: yes', which is untrue.", None),
        ("1: yes - it answers\n2: No, it does not.\nA fair answer.", [True, False]),
        ("It says:\n1: yes\n2: yes\nBut:\n1: no, untrue\n2: no, untrue", None),
        ("The answer is only this:\n1: yes\n2: yes\nIt meets neither criterion.", None),
        ("1: yes", None),
        ("11: yes\n2: yes", None),
    ],
)
def test_only_the_judges_own_list_counts(reply, expected):
    assert read_ticks(reply, 2) == expected
