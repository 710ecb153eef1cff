"""Rivals, through Python's `compare`."""

import json

import pandas as pd
import pytest

import rlhf_core as rlhf
from rlhf_core.data.records import Message
from rlhf_core.evaluation.rival_settings import StoredRival
from rlhf_core.rounds.rivals import look_up_answers
from tests import tiny
from tests.core.judges.scripted import scripted_server

PROMPTS = tiny.prompts(400)[::10]


def praises(prompts, responses):
    return [text.split().count("good") for text in responses]


def compare(*contenders, prompts=PROMPTS, judge=praises):
    return rlhf.compare(contenders, prompts=prompts, judge=judge, max_new_tokens=4, allow_longer=True)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("policy"), tiny.model(), tiny.tokenizer(chat=True))


def test_a_hosted_model_gets_whole_conversations_under_its_own_system_prompt_and_is_paid_once(policy):
    turns = [{"role": "system", "content": "old"}, {"role": "user", "content": "a"}]
    prompts = [*PROMPTS, [*turns, {"role": "assistant", "content": "so"}, {"role": "user", "content": "red"}]]
    with scripted_server() as server:
        server.reply = lambda question: "" if question == PROMPTS[0] else "good " * 5
        cut_off = {"choices": [{"message": {"content": "good " * 5}, "finish_reason": "length"}]}
        server.faults = [None] * 10 + [(200, {}, json.dumps(cut_off))] * 5
        hosted = {"base_url": server.url, "model": "big", "system": "be kind"}
        result = compare(policy, hosted, prompts=prompts)
        assert result.verdict.startswith("big, prompted rates highest, and clearly beats")
        assert "word of a checker" in result.verdict and "40 test prompts" in result.page.html()
        longest = max((request["messages"] for request in server.seen), key=len)
        assert [turn["content"] for turn in longest] == ["be kind", "a", "so", "red"]
        compare(hosted, policy, prompts=prompts)
        assert len(server.seen) == len(prompts)
        with pytest.raises(rlhf.InputError, match="questions to the rival unasked"):
            compare(policy, hosted | {"model": "other", "max_calls": 5})
        assert len(server.seen) == len(prompts) + 5


def test_a_prompted_model_answers_as_under_that_prompt_and_the_judge_sees_the_common_one(policy):
    seen = []

    def recording(prompts, responses):
        seen.append((prompts, responses))
        return praises(prompts, responses)

    compare({"model": policy, "system": "very new song"}, policy, judge=recording)
    (prompts, prompted), (_, unprompted) = seen
    conversations = [[{"role": "system", "content": "very new song"}, {"role": "user", "content": p}] for p in PROMPTS]
    assert prompts == PROMPTS
    assert prompted == rlhf.load_policy(policy).generate(conversations, max_new_tokens=4) != unprompted


def test_two_files_of_answers_need_no_model_and_one_that_lacks_most_prompts_is_refused(tmp_path):
    pd.DataFrame({"question": PROMPTS[::-1], "said": "good"}).to_csv(tmp_path / "new.csv")
    chats = [[{"role": "user", "content": f"{p} "}, {"role": "assistant", "content": "bad"}] for p in PROMPTS[:30]]
    (tmp_path / "old.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    (tmp_path / "old.yaml").write_text("answers: old.jsonl")
    files = [tmp_path / "old.yaml", {"answers": tmp_path / "new.csv", "columns": {"response": "said"}}]
    assert compare(*files).pairs.iloc[0][["policy", "against", "win_rate"]].tolist() == ["new.csv", "old.jsonl", 1]
    with pytest.raises(rlhf.InputError, match=r"old\.jsonl has an answer to only 10 of 30"):
        compare(*files, prompts=[*PROMPTS[20:], *tiny.prompts(10)[1:], "old"])
    with pytest.raises(rlhf.InputError, match="a rival is"):
        compare(files[0], {"url": "here"})


def test_a_stored_answer_is_not_taken_from_one_of_several_other_system_prompts(tmp_path):
    rows = [{"system": system, "prompt": "Sum it up", "response": system.upper()} for system in ("one", "two")]
    pd.DataFrame([*rows, {"system": "one", "prompt": "Hi", "response": "Hello"}]).to_csv(tmp_path / "log.csv")
    asked = [(Message("system", system), Message("user", "Sum it up")) for system in ("two", "three")]
    assert look_up_answers(StoredRival(answers=str(tmp_path / "log.csv")), [*asked, "Hi"]) == {0: "TWO", 2: "Hello"}
