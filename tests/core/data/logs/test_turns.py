"""The prompt and the reply in what an application's own function took and gave."""

import pytest

from rlhf_core.data.logs.records import Span
from rlhf_core.data.logs.turns import correction_of, prompt_of, reply_of
from rlhf_core.data.records import as_messages
from rlhf_core.data.rows import BadRow

HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    ("logged", "turns"),
    [
        ({"args": ["Why?"], "kwargs": {"user_id": "kim"}}, ["Why?"]),
        ({"args": [], "kwargs": {"text": "Why?", "user_id": "kim"}}, ["Why?"]),
        ({"messages": HISTORY, "question": "Why?"}, ["Hi", "Hello", "Why?"]),
        ({"message": "Why?", "conversation_history": HISTORY}, ["Hi", "Hello", "Why?"]),
        ({"question": "Why?", "context": ["It rained."]}, ["It rained.\n\nWhy?"]),
        ({"messages": [["user", "Why?"]]}, ["Why?"]),
    ],
)
def test_the_whole_prompt_is_found(logged, turns):
    assert [message.content for message in as_messages(prompt_of(Span("", "", input=logged)))] == turns


@pytest.mark.parametrize(
    "logged",
    [
        {"args": ["kim", "Why?"]},
        {"user_id": "kim"},
        {"prompt": "Answer {question}", "question": "Why?"},
        [{"lc": 1, "kwargs": "x"}],
        [{"role": "assistant", "tool_calls": "x"}, {"type": "function_call"}],
    ],
)
def test_an_unclear_prompt_is_left_out(logged):
    with pytest.raises(BadRow):
        prompt_of(Span("", "", input=logged))


def test_a_reply_is_whole_or_left_out():
    blocks = [{"type": "text", "text": "One."}, {"type": "text", "text": " Two."}]
    assert reply_of(Span("", "", output=blocks)) == "One. Two."
    assert reply_of(Span("", "", output='{"city": "Paris"}')) == '{"city": "Paris"}'
    assert correction_of('{"answer": "Paris"}') == '{"answer": "Paris"}'
    for unclear in ({"message": "success", "answer": "Paris"}, ["Pa", "ris"], '["red", "green"]'):
        with pytest.raises(BadRow, match="not clear"):
            reply_of(Span("", "", output=unclear))
