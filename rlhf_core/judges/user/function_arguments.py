"""Working out from a judge function's signature what to call it with.

Two styles work. Ours takes `(prompts, responses)`, under any names. TRL's takes `completions`, and any of `prompts` and
the data's columns, all by name.
"""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

from rlhf_core.data.records import Message, as_dicts, as_json, as_messages, prompt_text
from rlhf_core.data.tools import as_chat
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request, all_responses, one_by_one
from rlhf_core.plugins import Plugin

Parameter = inspect.Parameter
RESPONSE_NAMES = ("completions", "responses")
# A first parameter is given the prompts unless its name says otherwise.
OTHER_NAMES_FOR_RESPONSES = ("response", "completion", "output", "outputs", "replies", "generations")
REFERENCE_NAMES = ("answer", "answers", "solution", "reference", "ground_truth", "target", "label", "expected")
KNOWN_NAMES = ("prompts", *RESPONSE_NAMES, "messages", "rows")


def _log_nothing(*arguments: Any, **keywords: Any) -> None:
    return


# What TRL's trainer also passes. They carry nothing here, and are given only to a function that requires them.
TRAINER_ARGUMENTS = {"trainer_state": None, "log_extra": _log_nothing, "log_metric": _log_nothing}


class FunctionArguments:
    """Builds the arguments of one function. Each is a list with an entry for each response."""

    def __init__(self, function: Plugin) -> None:
        self._name = function.name
        parameters = list(inspect.signature(_undecorated(function.value)).parameters.values())
        kinds = {parameter.kind for parameter in parameters}
        variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        self._named = {parameter.name: parameter for parameter in parameters if parameter.kind not in variadic}
        self._takes_any_keyword = Parameter.VAR_KEYWORD in kinds
        self._positional = [name for name, parameter in self._named.items() if parameter.kind != Parameter.KEYWORD_ONLY]

        takes_only_keywords = self._takes_any_keyword and not self._positional and Parameter.VAR_POSITIONAL not in kinds
        names_the_responses = any(name in self._named for name in RESPONSE_NAMES)
        self.is_trl_style = "completions" in self._named or (takes_only_keywords and not names_the_responses)
        self._by_name = self.is_trl_style or names_the_responses
        if not self._by_name and len(self._positional) < 2 and Parameter.VAR_POSITIONAL not in kinds:
            raise InputError(f"The judge {self._name} must take (prompts, responses), or `completions` by name.")

    def build(self, requests: Sequence[Request], *, as_turns: bool) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments. With `as_turns`, prompts and responses are lists of messages."""
        asked = one_by_one(requests)
        prompts: list[Any] = [prompt_text(request.prompt) for request in asked]
        responses: list[Any] = all_responses(requests)
        if as_turns:
            prompts = [as_chat(request.prompt).messages for request in asked]
            responses = [as_chat((Message("assistant", text),)).messages for text in responses]

        known = {"prompts": prompts, "completions": responses, "responses": responses}
        keywords = self._columns(asked) | {name: value for name, value in known.items() if name in self._named}
        if self.is_trl_style and self._takes_any_keyword:
            keywords |= {"prompts": prompts, "completions": responses}
        if "messages" in self._named:
            keywords["messages"] = [as_dicts(as_messages(request.prompt)) for request in asked]
        if "rows" in self._named:
            keywords["rows"] = [{"prompt": as_json(one.prompt), **copy.deepcopy(dict(one.row))} for one in asked]

        leading = self._leading(prompts, responses, keywords)
        for name in self._positional[: len(leading)]:
            keywords.pop(name, None)
        self._fill_required(keywords, given_by_position=self._positional[: len(leading)])
        return leading, keywords

    def _leading(self, prompts: list[Any], responses: list[Any], keywords: dict[str, Any]) -> list[Any]:
        """The arguments that are passed by position, where names alone do not say what they are. Else none."""
        first_two = self._positional[:2]
        if not self._by_name:
            first, second = (*first_two, "", "")[:2]
            if first in OTHER_NAMES_FOR_RESPONSES and second in keywords and second != "prompts":
                return [responses]  # the second is a column
            is_reversed = first in OTHER_NAMES_FOR_RESPONSES or second in ("prompt", "prompts")
            return [responses, prompts] if is_reversed else [prompts, responses]
        if len(first_two) == 2 and first_two[1] in RESPONSE_NAMES and "prompts" not in self._positional[2:]:
            first = first_two[0]
            may_be_a_column = first in (*REFERENCE_NAMES, "messages") or (self.is_trl_style and first != "prompts")
            if not (may_be_a_column and first in keywords):
                return [prompts, responses]
        return []

    def _columns(self, asked: Sequence[Request]) -> dict[str, Any]:
        """A copy of each column that the function takes. A row that lacks the column has None."""
        names = dict.fromkeys(name for request in asked for name in request.row)
        wanted = [name for name in names if name not in KNOWN_NAMES and self._takes_column(name)]
        return {name: [copy.deepcopy(request.row.get(name)) for request in asked] for name in wanted}

    def _takes_column(self, name: str) -> bool:
        if name not in self._named:
            return self._takes_any_keyword
        # In our style, a parameter such as `weight=2` is a setting, even if a column happens to share its name.
        default = self._named[name].default
        return self.is_trl_style or default is Parameter.empty or default is None

    def _fill_required(self, keywords: dict[str, Any], given_by_position: Sequence[str]) -> None:
        """Add what TRL's trainer would pass. Raise InputError for any other required parameter that has no value."""
        for name, parameter in self._named.items():
            if name in keywords or name in given_by_position or parameter.default is not Parameter.empty:
                continue
            if name == "completion_ids":
                raise InputError(
                    f"The judge {self._name} takes `completion_ids`, and a judge gets only text. Use `completions` "
                    "or, to charge for tokens, `optimize.length_penalty`."
                )
            if name not in TRAINER_ARGUMENTS:
                raise InputError(
                    f"The judge {self._name} takes `{name}`, and the prompts have no such column. Add it, or give "
                    "the parameter a default."
                )
            keywords[name] = TRAINER_ARGUMENTS[name]


def _undecorated(function: Any) -> Any:
    """The function behind a decorator that passes on `*args, **kwargs` and, lacking `functools.wraps`, hides it."""
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if not inspect.isfunction(function) or kinds != [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]:
        return function
    enclosed = [value for value in inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(value)]
    return enclosed[0] if len(enclosed) == 1 else function
