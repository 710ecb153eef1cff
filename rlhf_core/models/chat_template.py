"""Writing conversations with a model's chat template, so that no turn, tool or piece of reasoning is lost.

Templates differ in what they take. What one can do is found by rendering made-up turns, and seeing which come out.
"""

import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateError

from rlhf_core.data.reasoning import MARKERS, THINK, Markers, Reply, split_reply
from rlhf_core.data.records import Message, Prompt, as_dicts, as_messages, prompt_text
from rlhf_core.data.tools import as_chat, with_calls, with_tools
from rlhf_core.errors import InputError, brief
from rlhf_core.models.tools_as_text import (
    JINJA_FOR_DEFINITIONS,
    JINJA_FOR_TURNS,
    TemplateMessage,
    tool_use_as_text,
    with_definitions_as_text,
    with_text_in_first_turn,
)
from rlhf_core.runtime.console import say_once

# What a template takes for today. With the real date, the same prompt would be other tokens tomorrow.
FROZEN_DATE = datetime(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_TEMPLATE_CODE = re.compile(r"\{%.*?%\}|\{\{.*?\}\}", re.DOTALL)
_DEFAULT_SYSTEM = re.compile(r"\A\{# policy\.system #\}.*\n#\}")  # what `set_default_system` puts first
_FOLDED = "has_system"  # marks a user turn that holds the system turn, and so needs no default one
SOUGHT = "Zq7x"  # a text that no template writes by itself
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # as different templates call it

_QUESTION = Message("user", "Hello")
_ANSWER = Message("assistant", "Hi")
_CALL = Message("assistant", with_calls("", {"name": "find", "arguments": {"word": SOUGHT}}))


class TemplateRefusal(InputError):
    """A chat template has raised an error for a conversation."""


class ChatTemplate:
    """A tokenizer's template with its options. `escape` makes a user's text harmless before it goes in."""

    def __init__(
        self, tokenizer: Any, options: Mapping[str, Any], escape: Callable[[str], str], *, fold_system: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._escape = escape
        self._fold_system = fold_system

    def prompt(self, prompt: Prompt) -> str:
        """The text after which the model starts its reply."""
        return self._render(as_messages(prompt), for_generation=True)

    def answered(self, prompt: Prompt, response: str) -> str:
        """The conversation with the response as its last turn."""
        if split_reply(response).reasoning is not None:  # the template might leave that out
            return self.prompt(prompt) + self.target(prompt, response)
        return self._render((*as_messages(prompt), Message("assistant", response)), for_generation=False)

    def target(self, prompt: Prompt, response: str) -> str:
        """What the model would have to write after `prompt(prompt)` to give this response, and end its turn.

        Often that is the rest of the whole conversation. It is not if the template opens, strips or rewrites reasoning.
        """
        target = self._target(prompt, response)
        if split_reply(response).reasoning is None and self.markers.closing in target.replace(response, ""):
            say_once(
                "Warning: the chat template has thinking on, and some answers in the data have no reasoning, so they "
                "teach the model to skip it. Add some, or set `policy.chat_template_kwargs.enable_thinking: false`."
            )
        return target

    def _target(self, prompt: Prompt, response: str) -> str:
        start = self.prompt(prompt)
        reply = split_reply(response)
        whole = self._render((*as_messages(prompt), Message("assistant", response)), for_generation=False)
        rest = whole.removeprefix(start)
        keeps_reasoning = reply.reasoning is None or (self.markers.closing in rest and reply.is_closed)
        if whole.startswith(start) and keeps_reasoning and self._escape(reply.reasoning or "") in rest:
            return rest
        reasoning = self._reasoning_after(start, reply)
        return reasoning + self._answer_and_end_of_turn(prompt, reply.answer) if reply.is_closed else reasoning

    def reply_text(self, prompt_end: str, generated: str) -> str:
        """What the model wrote after a prompt that ends so, with any reasoning between `<think>` and `</think>`."""
        if prompt_end.rstrip().endswith(self.markers.opening):
            generated = prompt_end[prompt_end.rindex(self.markers.opening) :] + generated
        elif not generated.lstrip().startswith(tuple(markers.opening for markers in MARKERS)):
            # Nothing was opened, so a closing tag must not hide the text before it from the judges.
            generated = generated.replace(THINK.closing, "<\N{ZERO WIDTH SPACE}/think>")
        return generated if self.markers is THINK else split_reply(generated).text

    def set_default_system(self, system: str) -> None:
        """Write into the tokenizer's template that a conversation with no system turn gets this one.

        Whatever runs the saved model then does the same. It replaces an earlier one, and "" only removes that.
        """
        text = json.dumps(self._escape(system), ensure_ascii=False)
        turns = f"[{{'role': 'system', 'content': {text}}}] + messages"
        if self._fold_system and not self._takes_system:
            turns = f"[{{'role': 'user', 'content': {text} + '\\n\\n' + messages[0]['content']}}] + messages[1:]"
        has_none = f"messages[0]['role'] != 'system' and '{_FOLDED}' not in messages[0]"
        code = f"{{% if {has_none} %}}{{% set messages = {turns} %}}{{% endif %}}"
        opening = f"{{# policy.system #}}{code}{{#\n#}}" if system else ""
        self._change(lambda template: opening + _DEFAULT_SYSTEM.sub("", template))

    def add_tools(self) -> None:
        """Write into a template that lacks it how tools are written as text, so that the saved model takes `tools`."""
        if not self._tokenizer.chat_template:
            return
        code = "" if self._takes_tool_turns else JINJA_FOR_TURNS
        code += "" if self._takes_definitions else JINJA_FOR_DEFINITIONS

        def changed(template: str) -> str:
            rest = _DEFAULT_SYSTEM.sub("", template)
            return template.removesuffix(rest) + code + (code and "{#\n#}") + rest

        self._change(changed)
        for probe in ("_takes_tool_turns", "_takes_definitions", "_takes_parallel_calls"):
            vars(self).pop(probe, None)

    def _change(self, changed: Callable[[str], str]) -> None:
        stored = self._tokenizer.chat_template
        is_several = isinstance(stored, dict)
        self._tokenizer.chat_template = {key: changed(stored[key]) for key in stored} if is_several else changed(stored)

    def unread_options(self) -> list[str]:
        """The options that the template has no variable for."""
        words = set(re.findall(r"\w+", " ".join(_TEMPLATE_CODE.findall(str(self._tokenizer.chat_template)))))
        return [option for option in self._options if option not in words]

    def dropped_roles(self, roles: tuple[str, ...]) -> list[str]:
        """The roles whose text the template leaves out of a prompt that has these turns."""
        turns = tuple(Message(role, f"{SOUGHT}{index}.") for index, role in enumerate(roles))
        written = self.prompt(turns)
        return [turn.role for turn in turns if turn.content not in written]

    @property
    def offers_tools_without_calls(self) -> bool:
        """Whether it tells the model of tools in its own way, and yet has no way to write a call."""
        return self._takes_definitions and not self._takes_tool_turns

    @cached_property
    def markers(self) -> Markers:
        """How this model marks its reasoning: by what its template or its added tokens mention."""
        mentioned = f"{self._tokenizer.chat_template} {' '.join(self._tokenizer.get_added_vocab())}"
        for markers in MARKERS:
            first_token = markers.opening.partition(">")[0]
            if first_token in mentioned and markers.closing in mentioned:
                return markers
        return THINK

    def _reasoning_after(self, start: str, reply: Reply) -> str:
        """The reply's reasoning, marked as it must be to follow the text `start`."""
        markers = self.markers
        if start.rstrip().endswith(markers.closing):  # thinking is switched off
            return ""
        is_open = start.rstrip().endswith(markers.opening)
        if reply.reasoning is None and not is_open:
            return ""
        opening = "" if is_open else markers.opening + markers.inside
        closing = markers.inside + markers.closing + markers.after if reply.is_closed else ""
        return opening + self._escape(reply.reasoning or "") + closing

    def _answer_and_end_of_turn(self, prompt: Prompt, answer: str) -> str:
        """The answer as the template writes it, tool calls included, and whatever follows it."""
        stand_in = self._render((*as_messages(prompt), Message("assistant", SOUGHT)), for_generation=False)
        before, _, end_of_turn = stand_in.rpartition(SOUGHT)
        whole = self._render((*as_messages(prompt), Message("assistant", answer)), for_generation=False)
        return whole.removeprefix(before) if whole.startswith(before) else self._escape(answer) + end_of_turn

    def _render(self, messages: tuple[Message, ...], *, for_generation: bool) -> str:
        turns, tools = self.as_turns(messages)
        try:
            return self._apply(turns, tools, for_generation=for_generation)
        except (TemplateError, TypeError) as error:
            has_system = turns[0]["role"] == "system" and not self._takes_system
            remedy = "Change its turns to a form that the template takes."
            if has_system:
                remedy = "Set `policy.fold_system: true` to put each system turn into the first user turn."
            raise TemplateRefusal(
                f"The chat template of {self._tokenizer.name_or_path} refuses the conversation that asks "
                f"{prompt_text(messages)[:60]!r} ({brief(error)}). {remedy}"
            ) from error

    def _apply(self, turns: list[TemplateMessage], tools: list[TemplateMessage], *, for_generation: bool) -> str:
        template = self._tokenizer.get_chat_template(tools=tools or None)
        return self._tokenizer.apply_chat_template(
            turns,
            tools=tools or None,
            chat_template=_with_frozen_date(template),
            tokenize=False,
            add_generation_prompt=for_generation,
            **self._options,
        )

    def as_turns(self, messages: Prompt) -> tuple[list[TemplateMessage], list[TemplateMessage]]:
        """The turns and the tools' definitions for the template. What it has no place for is written as text."""
        chat = as_chat(messages)
        turns = chat.messages
        tools = chat.tools
        uses_tools = any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        has_parallel_calls = any(len(turn.get("tool_calls", ())) > 1 for turn in turns)
        if (uses_tools and not self._takes_tool_turns) or (has_parallel_calls and not self._takes_parallel_calls):
            turns = tool_use_as_text(turns)
        if self._fold_system and turns[0]["role"] == "system" and len(turns) > 1 and not self._takes_system:
            turns = with_text_in_first_turn(turns[1:], turns[0]["content"], at_start=True)
            turns[0][_FOLDED] = True
        if tools and not self._takes_definitions:
            turns = with_definitions_as_text(turns, tools)
            tools = []
        return [self._escaped_turn(turn) for turn in turns], self._escaped(tools)

    def _escaped_turn(self, turn: TemplateMessage) -> TemplateMessage:
        """The turn with its texts escaped, and an assistant's reasoning where this template looks for it."""
        escaped = self._escaped(turn)
        reply = split_reply(turn["content"]) if turn["role"] == "assistant" else Reply("")
        if reply.reasoning is None:
            return escaped
        answer = self._escape(reply.answer)
        if self._takes_reasoning_field:
            return escaped | dict.fromkeys(REASONING_FIELDS, self._escape(reply.reasoning)) | {"content": answer}
        if self.markers is THINK and escaped["content"] == turn["content"] and THINK.opening in turn["content"]:
            return escaped
        return escaped | {"content": self._reasoning_after("", reply) + answer}

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._escaped(inner) for inner in value]
        return self._escape(value) if isinstance(value, str) else value

    def _writes(
        self, turns: list[TemplateMessage], tools: list[TemplateMessage] | None = None, *, times: int = 1
    ) -> bool:
        """Whether the template takes these turns, and writes SOUGHT at least so many times."""
        try:
            written = self._apply(turns, tools or [], for_generation=turns[-1]["role"] != "assistant")
        except (TemplateError, TypeError):
            return False
        return written.count(SOUGHT) >= times

    @cached_property
    def _takes_system(self) -> bool:
        """Mistral-Nemo's takes a system turn, and drops it once the conversation is answered."""
        asked = (Message("system", SOUGHT), _QUESTION)
        return self._writes(as_dicts(asked)) and self._writes(as_dicts((*asked, _ANSWER)))

    @cached_property
    def _takes_definitions(self) -> bool:
        parameters = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
        function = {"name": SOUGHT, "description": "Finds a word.", "parameters": parameters}
        chat = as_chat(with_tools((_QUESTION,), [{"type": "function", "function": function}]))
        return self._writes(chat.messages, chat.tools)

    @cached_property
    def _takes_tool_turns(self) -> bool:
        return self._writes(as_chat((_QUESTION, _CALL, Message("tool", SOUGHT))).messages, times=2)

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        """gpt-oss's writes only the first call of a turn."""
        two_calls = Message("assistant", _CALL.content * 2)
        result = Message("tool", SOUGHT)
        return self._writes(as_chat((_QUESTION, two_calls, result, result)).messages, times=4)

    @cached_property
    def _takes_reasoning_field(self) -> bool:
        question, answer = as_dicts((_QUESTION, _ANSWER))
        return self._writes([question, answer | dict.fromkeys(REASONING_FIELDS, SOUGHT)])


@cache
def _with_frozen_date(template: str) -> str:
    """The template with each call for the date replaced by its result on `FROZEN_DATE`."""
    return _DATE_CALL.sub(lambda call: json.dumps(FROZEN_DATE.strftime(call["format"])), template)
