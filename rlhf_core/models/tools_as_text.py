"""Writing tools as text, for a chat template that has no place for them.

Definitions go into the first turn, calls are `<tool_call>` blocks, and results are the user's turns. The same is here
in Python, for any model, and in Jinja, for the template of one that is trained on it.
"""

import json
from dataclasses import replace
from typing import Any

from rlhf_core.data.records import Message, as_dicts
from rlhf_core.data.tools import with_calls

TemplateMessage = dict[str, Any]
HEADING = "You may call these tools:\n"

# Each rewrites `messages`, and writes nothing.
JINJA_FOR_TURNS = """\
{%- set plain = namespace(turns=[], follows_a_result=false) -%}
{%- for turn in messages -%}
    {%- set new = namespace(role=turn['role'], content=turn['content']) -%}
    {%- for call in turn['tool_calls'] or [] -%}
        {%- set function = call['function'] or call -%}
        {%- set arguments = function['arguments'] or {} -%}
        {%- set arguments = arguments if arguments is string else arguments | tojson -%}
        {%- set block = '{"name": ' + (function['name'] | tojson) + ', "arguments": ' + arguments + '}' -%}
        {%- set before = new.content + '\\n' if new.content else '' -%}
        {%- set new.content = before + '<tool_call>\\n' + block + '\\n</tool_call>' -%}
    {%- endfor -%}
    {%- if turn['role'] == 'tool' -%}
        {%- set new.role = 'user' -%}
        {%- set new.content = '<tool_response>\\n' ~ new.content ~ '\\n</tool_response>' -%}
    {%- endif -%}
    {%- if plain.follows_a_result and new.role == 'user' -%}
        {%- set new.content = plain.turns[-1]['content'] + '\\n' + new.content -%}
        {%- set plain.turns = plain.turns[:-1] -%}
    {%- endif -%}
    {%- set is_as_it_was = new.content == turn['content'] -%}
    {%- set plain.turns = plain.turns + [turn if is_as_it_was else {'role': new.role, 'content': new.content}] -%}
    {%- set plain.follows_a_result = turn['role'] == 'tool' -%}
{%- endfor -%}
{%- set messages = plain.turns -%}
"""
JINJA_FOR_DEFINITIONS = """\
{%- if tools -%}
    {%- set parts = [HEADING + (tools | tojson), messages[0]['content']] -%}
    {%- set parts = parts[::-1] if messages[0]['role'] == 'system' else parts -%}
    {%- set messages = [{'role': messages[0]['role'], 'content': parts | join('\\n\\n')}] + messages[1:] -%}
{%- endif -%}
""".replace("HEADING", json.dumps(HEADING))


def with_definitions_as_text(turns: list[TemplateMessage], tools: list[TemplateMessage]) -> list[TemplateMessage]:
    definitions = HEADING + json.dumps(tools, ensure_ascii=False)
    return with_text_in_first_turn(turns, definitions, at_start=turns[0]["role"] != "system")


def tool_use_as_text(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    """The turns with calls in the assistant's text and results in the user's, so that the two still alternate."""
    plain: list[Message] = []
    follows_a_result = False
    for turn in turns:
        message = Message(turn["role"], turn["content"])
        if "tool_calls" in turn:
            message = Message("assistant", with_calls(turn["content"], turn["tool_calls"]))
        elif turn["role"] == "tool":
            message = Message("user", f"<tool_response>\n{turn['content']}\n</tool_response>")
        if follows_a_result and message.role == "user":
            message = replace(message, content=f"{plain.pop().content}\n{message.content}")
        plain.append(message)
        follows_a_result = turn["role"] == "tool"
    return as_dicts(tuple(plain))


def with_text_in_first_turn(turns: list[TemplateMessage], text: str, *, at_start: bool) -> list[TemplateMessage]:
    first, *others = turns
    paragraphs = [text, first["content"]] if at_start else [first["content"], text]
    return [first | {"content": "\n\n".join(paragraphs)}, *others]
