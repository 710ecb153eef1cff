"""Reading the tool calls in a reply, in the format that the policy's own chat template writes them.

A call in another family's format is only text, as it is to whatever serves the model.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rlhf_core.data.reasoning import Reply, split_reply
from rlhf_core.data.records import Message, as_messages
from rlhf_core.data.tools import with_calls, with_tools
from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy
from rlhf_core.models.chat_template import TemplateRefusal

Definitions = Sequence[dict[str, Any]]  # of the tools, in OpenAI's form


class MalformedCall(ValueError):
    """A reply begins a call that cannot be read."""


@dataclass(frozen=True)
class ParsedCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """How a family of models writes its calls."""

    opening: str  # a pattern for what begins them
    closing: str  # what ends them, if anything but the next opening or the end of the reply does
    read: Callable[[str, Definitions], list[ParsedCall]]  # of the text between the two
    keeps_text: bool = True  # whether the template has a place for what a reply says beside its calls

    def calls_in(self, answer: str, definitions: Definitions) -> tuple[str, list[ParsedCall]]:
        """Return the text beside the calls, and the calls. Raise `MalformedCall` if any cannot be read."""
        text, *blocks = re.split(self.opening, answer)
        calls = []
        for block in blocks:
            body, closing, after = block.partition(self.closing) if self.closing else (block, "", "")
            if closing != self.closing:
                raise MalformedCall("the call does not end")
            try:
                calls += self.read(body.strip(), definitions)
            except (ValueError, SyntaxError, TypeError, RecursionError) as error:
                raise MalformedCall(str(error)[:200]) from None
            text += after
        if blocks and not calls:
            raise MalformedCall("it names no function")
        return text.strip() if self.keeps_text else "", calls


def _call(name: Any, arguments: Any) -> ParsedCall:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and its arguments by name")
    json.dumps([name, arguments], ensure_ascii=False).encode()  # raises for what no template can write
    return ParsedCall(name, arguments)


def _json_calls(body: str, definitions: Definitions) -> list[ParsedCall]:
    """`{"name": "f", "arguments": {"x": 1}}`, or a list of those."""
    value = json.loads(body)
    objects = [one if isinstance(one, dict) else {} for one in (value if isinstance(value, list) else [value])]
    return [_call(one.get("name"), one.get("arguments", one.get("parameters", {}))) for one in objects]


def _named_json_call(body: str, definitions: Definitions) -> list[ParsedCall]:
    """`f`, some markers, and `{"x": 1}`."""
    match = re.fullmatch(r"([\w.-]+)[^{]*(\{.*)", body, re.DOTALL)
    return [_call(match[1], json.loads(match[2]))] if match else []


def _tagged_call(body: str, definitions: Definitions) -> list[ParsedCall]:
    """`<function=f><parameter=x>1</parameter></function>`. Only the tool's definition says whether 1 is a number."""
    match = re.fullmatch(r"<function=([^>]+)>(.*)</function>", body, re.DOTALL)
    if not match:
        return []
    function: Mapping[str, Any] = next(
        (one["function"] for one in definitions if one["function"]["name"] == match[1]), {}
    )
    kinds = function.get("parameters", {}).get("properties", {})
    arguments = {}
    for name, text in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", match[2], re.DOTALL):
        arguments[name] = text if kinds.get(name, {}).get("type", "string") == "string" else _json_or_python(text)
    return [_call(match[1], arguments)]


def _json_or_python(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return ast.literal_eval(text.strip())  # a template may print `True`


def _python_calls(body: str, definitions: Definitions) -> list[ParsedCall]:
    """`[f(x=1)]`. It is parsed, and never run."""
    calls = []
    for node in getattr(ast.parse(body, mode="eval").body, "elts", ()):
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("a call needs a name, and its arguments by name")
        arguments = {str(one.arg): _json_or_python(ast.unparse(one.value)) for one in node.keywords}
        calls.append(_call(ast.unparse(node.func), arguments))
    return calls


def _gemma_call(body: str, definitions: Definitions) -> list[ParsedCall]:
    """`call:f{x:<|"|>text<|"|>}`, which is JSON with bare keys and another mark for quoting."""
    pieces = body.removeprefix("call:").split('<|"|>')
    pieces[0::2] = [re.sub(r"([{,]\s*)([\w-]+)\s*:", r'\1"\2":', piece) for piece in pieces[0::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return _named_json_call("".join(pieces), definitions)


FORMATS = (
    CallFormat("<tool_call>", "</tool_call>", _json_calls),  # Qwen 2.5 and 3, Granite 4, and any with no tool template
    CallFormat("<tool_call>", "</tool_call>", _tagged_call),  # Qwen 3.5
    CallFormat(r"<\|tool_call>", "<tool_call|>", _gemma_call),
    CallFormat(r"\[TOOL_CALLS\]", "", _json_calls),  # Mistral
    CallFormat(r"\[TOOL_CALLS\]", "", _named_json_call),  # Mistral's later models
    CallFormat(r"<\|tool_call_start\|>", "<|tool_call_end|>", _python_calls),  # LFM2
    CallFormat(r"<\|tool_call\|>", "", _json_calls),  # Granite 3
    CallFormat(r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"name":\s*"[^"]*",\s*"parameters")', "", _json_calls),  # Llama 3
    CallFormat(r"(?:<\|channel\|>commentary)? ?to=functions\.", "", _named_json_call),  # gpt-oss
)


def call_format_of(policy: Policy) -> CallFormat:
    """Return the format that reads back a call as the policy's template writes it. Raise `InputError` if none does."""
    call = ParsedCall("find", {"word": "red", "count": 2})
    kinds = {"word": {"type": "string", "description": "Any."}, "count": {"type": "integer", "description": "Any."}}
    function = {"name": "find", "description": "Finds.", "parameters": {"type": "object", "properties": kinds}}
    definitions = [{"type": "function", "function": function}]
    prompt = with_tools((Message("user", "Hello"),), definitions)
    reply = Reply(with_calls("", vars(call)), reasoning="Any.")
    written = policy.response_text(policy.exchange(prompt, reply.text))
    if policy.encoder.template.offers_tools_without_calls:
        raise InputError(
            f"{policy.encoder.tokenizer.name_or_path} cannot be given tools: its chat template lists them, but cannot "
            "write a call. Use a newer template of that model."
        )
    called = (*as_messages(prompt), Message("assistant", replace(reply, answer=f"Looking. {reply.answer}").text))
    keeps_text = False
    with suppress(TemplateRefusal):
        rendered = policy.encoder.template.prompt((*called, Message("tool", "Found.")))
        keeps_text = "Found." in rendered.partition("Looking.")[2]
    for call_format in FORMATS:
        with suppress(MalformedCall):
            if call_format.calls_in(split_reply(written).answer, definitions)[1] == [call]:
                return replace(call_format, keeps_text=keeps_text)
    raise InputError(
        f"{policy.encoder.tokenizer.name_or_path} cannot be given tools: its chat template writes a call as "
        f"{written[:200]!r}, which is in no format that is known here."
    )
