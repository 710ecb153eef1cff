"""Each family's way of writing a call."""

import pytest

from rlhf_core.episodes.calls import FORMATS, MalformedCall, ParsedCall

KINDS = {"id": {"type": "string"}, "count": {"type": "integer"}, "all": {"type": "boolean"}}
DEFINITIONS = [{"type": "function", "function": {"name": "find", "parameters": {"properties": KINDS}}}]
CALL = ParsedCall("find", {"id": "007", "count": 2, "all": True})
ARGUMENTS = '{"id": "007", "count": 2, "all": true}'
JSON = f'{{"name": "find", "arguments": {ARGUMENTS}}}'
TAGS = "<parameter=id>\n007\n</parameter>\n<parameter=count>\n2\n</parameter>\n<parameter=all>\nTrue\n</parameter>"
WRITTEN = [
    f"<tool_call>\n{JSON}\n</tool_call>",
    f"<tool_call>\n<function=find>\n{TAGS}\n</function>\n</tool_call>",
    '<|tool_call>call:find{all:true,count:2,id:<|"|>007<|"|>}<tool_call|>',
    f"[TOOL_CALLS][{JSON}]",
    f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}",
    '<|tool_call_start|>[find(id="007", count=2, all=True)]<|tool_call_end|>',
    f"<|tool_call|>[{JSON}]",
    f'{{"name": "find", "parameters": {ARGUMENTS}}}',
    f" to=functions.find<|channel|>commentary json<|message|>{ARGUMENTS}",
]


@pytest.mark.parametrize(("call_format", "written"), list(zip(FORMATS, WRITTEN, strict=True)))
def test_a_call_is_read_whole_and_one_that_breaks_off_is_malformed(call_format, written):
    assert call_format.calls_in(written, DEFINITIONS) == ("", [CALL])
    assert call_format.calls_in('{"name": "Ann", "age": 3}', DEFINITIONS) == ('{"name": "Ann", "age": 3}', [])
    for end in range(30, len(written)):
        with pytest.raises(MalformedCall):
            call_format.calls_in(written[:end], DEFINITIONS)


def test_several_calls_keep_their_order_and_the_text_around_them():
    second = WRITTEN[0].replace("find", "other")
    text, calls = FORMATS[0].calls_in(f"One moment. {WRITTEN[0]}{second}Thanks.", DEFINITIONS)
    assert (text, [call.name for call in calls]) == ("One moment. Thanks.", ["find", "other"])
    with pytest.raises(MalformedCall):
        FORMATS[0].calls_in(WRITTEN[0] + "<tool_call>[]</tool_call><tool_call>7</tool_call>", DEFINITIONS)


def test_a_call_in_python_is_never_run(tmp_path):
    with pytest.raises(MalformedCall):
        FORMATS[5].calls_in(f"<|tool_call_start|>[find(id=open('{tmp_path}/x', 'w'))]<|tool_call_end|>", DEFINITIONS)
    assert not list(tmp_path.iterdir())
