"""Each tool's export, in the shapes that its own source or specification gives."""

import csv
import io
import json

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from rlhf_core.data.demonstrations import read_demonstrations
from rlhf_core.data.in_memory import preferences_from, prompts_from
from rlhf_core.data.records import as_dicts
from rlhf_core.data.settings import PromptSettings
from rlhf_core.errors import InputError

SYSTEM = {"role": "system", "content": "You answer for a bike shop."}
QUESTION = {"role": "user", "content": "My bell is missing. I am kim@mail.test."}
REDACTED = {"role": "user", "content": "My bell is missing. I am [EMAIL_1]."}
TOOL = {"type": "function", "function": {"name": "find_order", "parameters": {"type": "object"}}}


def said(text):
    return {"role": "assistant", "content": text}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def ratings(reading):
    return {one.texts[0]: one.votes[0].good for one in reading.records if one.share_good is not None}


def pairs(reading):
    return [one.texts if one.leads()[0] > 0 else one.texts[::-1] for one in reading.records if len(one.texts) == 2]


def langfuse_trace(number, reply):
    ids = {"id": f"t{number}", "name": "chat", "user_id": "kim@mail.test", "session_id": "s"}
    return ids | {"input": json.dumps({"messages": [SYSTEM, QUESTION]}), "output": json.dumps(said(reply))}


def langfuse_score(number, value, name="thumb", source="API", **fields):
    return {"id": "x", "trace_id": f"t{number}", "name": name, "value": value, "source": source, **fields}


@pytest.mark.parametrize("form", ["scores first", "traces first", "one folder", "csv", "old flags"])
def test_langfuse_gives_peoples_thumbs_on_plain_replies_however_its_files_are_given(tmp_path, form):
    traces = write(tmp_path / "traces.jsonl", [langfuse_trace(1, "Which order?"), langfuse_trace(2, "No.")])
    rows = [langfuse_score(1, 1), langfuse_score(2, 0), langfuse_score(2, 1, "hallucination", "EVAL")]
    scores = write(tmp_path / "scores.jsonl", rows)
    if form == "csv":
        with open(scores := str(tmp_path / "scores.csv"), "w", newline="") as file:  # noqa: PTH123
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    source, options = {
        "traces first": (traces, {"answers": scores}),
        "one folder": (tmp_path, {}),
        "old flags": (scores, {"answers": traces, "join": "trace_id=id", "columns": {"thumb": "value"}}),
    }.get(form, (scores, {"answers": traces}))
    reading = preferences_from(source, **options)
    assert ratings(reading) == {"Which order?": True, "No.": False}
    assert as_dicts(reading.records[0].prompt) == [SYSTEM, REDACTED]
    assert "kim@" not in repr(reading)


def test_a_thumb_on_a_request_lands_on_the_call_that_gave_its_reply(tmp_path):
    def observation(name, kind, given, output, **more):
        ids = {"id": name, "traceId": "t", "projectId": "p", "parentObservationId": None if kind == "SPAN" else "root"}
        return ids | {"type": kind, "input": given, "output": output, "startTime": "2026-05-01T10:00:00Z", **more}

    def score(value, data_type, subject):
        return {"id": "s", "name": "thumb", "source": "API", "value": value, "dataType": data_type, "subject": subject}

    rows = [
        observation("root", "SPAN", {"args": [], "kwargs": {"question": "Bell?"}}, "Which order?", sessionId="s7"),
        observation(
            "reply", "GENERATION", {"messages": [SYSTEM, QUESTION], "tools": [TOOL]}, said("Which order?"), model="v2"
        ),
        observation("title", "GENERATION", [{"role": "user", "content": "Title this."}], said("A bell")),
        score(True, "BOOLEAN", {"kind": "trace", "id": "t"}),
        score("Which order is it?", "CORRECTION", {"kind": "observation", "id": "reply", "traceId": "t"}),
        score(False, "BOOLEAN", {"kind": "session", "id": "s7"}),
    ]
    reading = preferences_from(write(tmp_path / "export.jsonl", rows))
    assert (ratings(reading), pairs(reading)) == ({"Which order?": True}, [("Which order is it?", "Which order?")])
    rating = reading.records[-1]
    assert [message.role for message in rating.prompt] == ["system", "tools", "user"]
    assert (rating.responses[0].model, rating.extra["trace_session"]) == ("v2", "s7")
    assert "whole session" in reading.skipped[0].reason

    answers = read_demonstrations(PromptSettings(source=str(tmp_path / "export.jsonl"))).records
    assert [answer.response for answer in answers] == ["Which order is it?"]


def test_scores_without_their_traces_ask_for_the_second_file(tmp_path):
    with pytest.raises(InputError, match="--answers FILE"):
        preferences_from(write(tmp_path / "scores.jsonl", [langfuse_score(1, 1)]))


def test_a_log_is_redacted_as_prompts_and_beside_votes_of_ones_own(tmp_path):
    traces = write(tmp_path / "traces.jsonl", [langfuse_trace(1, "a"), langfuse_trace(2, "b")])
    assert [as_dicts(row.prompt) for row in prompts_from(traces).records] == [[SYSTEM, REDACTED]]
    votes = write(tmp_path / "votes.jsonl", [{"trace_id": "t1", "thumb": "up"}])
    assert "kim@" not in repr(preferences_from(votes, answers=traces, join="trace_id=id").records)
    assert "kim@" in repr(prompts_from(traces, redact=False).records)


def open_webui(rated, rating, siblings=None, **changes):
    def node(parent, role, content, model=None):
        return {"parentId": parent, "role": role, "content": content, "model": model}

    reasoned = '<details type="reasoning" done="true">\n> Hm.\n</details>\nWhich order?'
    items = [{"type": "message", "content": [{"type": "output_text", "text": "Buy another."}]}]
    tree = {
        "q": node(None, "user", QUESTION["content"]),
        "a": node("q", "assistant", reasoned, "left"),
        "b": node("q", "assistant", "", "right") | {"output": items},
        "q2": node("a", "user", "B17") | changes,
        "c": node("q2", "assistant", "Found it.", "left"),
    }
    chat = {"params": {"system": SYSTEM["content"]}, "history": {"messages": tree, "currentId": "c"}}
    return {
        "user_id": "u1",
        "type": "rating",
        "data": {"rating": rating, "model_id": tree[rated]["model"], "sibling_model_ids": siblings},
        "meta": {"chat_id": "chat", "message_id": rated},
        "snapshot": {"chat": {"chat": chat}},
    }


@pytest.mark.parametrize(
    ("rows", "expected", "chosen"),
    [
        ([open_webui("a", 1)], {"Which order?": True}, []),
        ([open_webui("a", "1", ["right"])], {"Which order?": True}, [("Which order?", "Buy another.")]),
        ([open_webui("a", -1, ["right"])], {"Which order?": False}, [("Buy another.", "Which order?")]),
        (
            [open_webui("a", 1, ["right"]), open_webui("b", 1, ["left"])],
            {"Which order?": True, "Buy another.": True},
            [],
        ),
    ],
)
def test_open_webui_rates_the_named_message_and_those_beside_it(rows, expected, chosen):
    reading = preferences_from(rows)
    assert (ratings(reading), pairs(reading)) == (expected, chosen)
    assert {one.prompt for one in reading.records} == {reading.records[0].prompt}
    assert as_dicts(reading.records[0].prompt) == [SYSTEM, REDACTED]


def test_open_webui_keeps_the_history_and_leaves_out_what_it_cannot_show_whole():
    (rating,) = preferences_from([open_webui("c", 1)]).records
    assert [message.content for message in rating.prompt[2:]] == ["Which order?", "B17"]
    with pytest.raises(InputError, match="files, searches or tools"):
        preferences_from([open_webui("c", 1, files=[{"type": "file"}])])
    with pytest.raises(InputError, match="as JSON"):
        preferences_from([{"id": "f", "chat_id": "c", "sibling_model_ids": "", "rating": "1"}])


def test_langsmith_runs_and_feedback(tmp_path):
    def serialised(kind, content):
        return {"lc": 1, "type": "constructor", "id": ["langchain", "messages", kind], "kwargs": {"content": content}}

    def feedback(key, source, **fields):
        return {"run_id": "r", "key": key, "feedback_source": source, **fields}

    common = {"trace_id": "r", "session_id": "the-project", "start_time": "2026-05-01T10:00:00"}
    chain = {"id": "r", "run_type": "chain", "inputs": {"question": "Bell?"}, "outputs": {"output": "Which order?"}}
    chain |= {"extra": {"metadata": {"thread_id": "th"}}, "feedback_stats": {"stars": {"n": 1, "avg": 5}}}
    messages = [serialised("SystemMessage", SYSTEM["content"]), serialised("HumanMessage", QUESTION["content"])]
    generation = {"text": "Which order?", "message": serialised("AIMessage", "Which order?")}
    call = {"id": "l", "parent_run_id": "r", "run_type": "llm", "inputs": {"messages": [messages]}}
    call |= {"outputs": {"generations": [[generation]]}, "extra": {"metadata": {"ls_model_name": "v2"}}}
    runs = write(tmp_path / "runs.jsonl", [common | chain, common | call])
    given = [
        feedback("stars", {"type": "api"}, score=5, correction={"output": "Which order is it?"}),
        feedback("concise", {"type": "api", "metadata": {"__run": {"run_id": "e"}}}, score=0),
        feedback("correct", {"type": "model"}, score=0),
    ]
    with pytest.raises(InputError, match="--good-from"):
        preferences_from(runs, answers=write(tmp_path / "feedback.jsonl", given))
    reading = preferences_from(runs, answers=str(tmp_path / "feedback.jsonl"), good_from=4)
    assert (ratings(reading), pairs(reading)) == ({"Which order?": True}, [("Which order is it?", "Which order?")])
    rating = reading.records[-1]
    assert (as_dicts(rating.prompt), rating.extra["trace_session"], len(rating.votes)) == ([SYSTEM, REDACTED], "th", 1)
    assert ratings(preferences_from(runs, feedback="stars", good_from=4)) == {"Which order?": True}


def text_parts(text):
    return [{"type": "text", "content": text}]


CHAT_SPAN = {
    "gen_ai.operation.name": "chat",
    "gen_ai.conversation.id": "c9",
    "gen_ai.response.id": "reply-1",
    "gen_ai.response.model": "v2",
    "gen_ai.system_instructions": json.dumps(text_parts(SYSTEM["content"])),
    "gen_ai.tool.definitions": json.dumps([{"type": "function", "name": "find_order"}]),
    "gen_ai.input.messages": json.dumps(
        [
            {"role": "user", "parts": text_parts(QUESTION["content"])},
            {"role": "assistant", "parts": [{"type": "tool_call", "id": "1", "name": "find_order", "arguments": {}}]},
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": "1", "response": {"late": True}}]},
        ]
    ),
    "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": text_parts("It is late.")}]),
}
THUMB = {"gen_ai.evaluation.name": "user_feedback", "gen_ai.evaluation.score.value": 0.0}


def printed_by_the_sdk():
    output = io.StringIO()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=output)))
    tracer = provider.get_tracer("shop")
    with tracer.start_as_current_span("POST /chat"), tracer.start_as_current_span("chat", attributes=CHAT_SPAN) as span:
        span.add_event("gen_ai.evaluation.result", THUMB)
        span.add_event("gen_ai.evaluation.result", THUMB | {"gen_ai.evaluation.name": "Relevance"})
    return output.getvalue()


def as_otlp():
    """The thumb comes later, in a log record of another trace."""
    traces = TracesData()
    span = traces.resource_spans.add().scope_spans.add().spans.add(trace_id=b"a" * 16, span_id=b"b" * 8)
    span.start_time_unix_nano = 1_780_000_000 * 10**9
    for key, value in CHAT_SPAN.items():
        span.attributes.add(key=key).value.string_value = value
    thumb = THUMB | {"gen_ai.response.id": "reply-1"}
    typed = [
        {"key": key, "value": {"doubleValue" if value == 0 else "stringValue": value}} for key, value in thumb.items()
    ]
    record = {"eventName": "gen_ai.evaluation.result", "traceId": "f" * 32, "spanId": "e" * 16, "attributes": typed}
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}
    return f"{json.dumps(MessageToDict(traces))}\n{json.dumps(logs)}"


@pytest.mark.parametrize("export", [printed_by_the_sdk, as_otlp])
def test_opentelemetry_spans_with_their_evaluations(tmp_path, export):
    (tmp_path / "spans.json").write_text(export())
    (rating,) = preferences_from(tmp_path / "spans.json").records
    assert (rating.texts, rating.share_good, rating.responses[0].model) == (("It is late.",), 0, "v2")
    assert [message.role for message in rating.prompt] == ["system", "tools", "user", "assistant", "tool"]
    assert (rating.prompt[2].content, rating.prompt[-1].content) == (REDACTED["content"], '{"late": true}')
    assert rating.extra["trace_session"] == "c9"


def test_the_responses_api(tmp_path):
    call = {"type": "function_call", "call_id": "1", "name": "find_order", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "late"}
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It is late."}]}
    trace = langfuse_trace(1, "") | {
        "input": {"instructions": SYSTEM["content"], "input": [QUESTION, call, result]},
        "output": {"object": "response", "text": {"format": {}}, "output": [{"type": "reasoning"}, message]},
    }
    (rating,) = preferences_from([trace, langfuse_score(1, 1)]).records
    assert ([turn.role for turn in rating.prompt], rating.texts) == (
        ["system", "user", "assistant", "tool"],
        ("It is late.",),
    )
