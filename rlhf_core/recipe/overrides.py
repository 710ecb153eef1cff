"""Reading the YAML of a recipe, and applying `--set` overrides to it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rlhf_core.credentials import is_secret_name, remember_secrets, without_secrets
from rlhf_core.errors import InputError, brief

MAX_VALUES = 100_000  # in one YAML text, counting each alias as all that it stands for
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def read_yaml(path: Path, what: str) -> Any:
    """Parse a YAML file. `what` is what an error calls the file, such as "recipe"."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"The {what} {path} cannot be read ({brief(error)}). Give a UTF-8 YAML file.") from error
    return parse_yaml(text, str(path))


def parse_yaml(text: str, where: str) -> Any:
    """Parse YAML text. `where` says in an error where the text came from."""
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:  # not given as the cause, since it quotes the line, which may hold a key
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise InputError(f"{where}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid YAML ({brief(error)}).") from error


def with_override(values: dict[str, Any], override: str) -> dict[str, Any]:
    """A copy of the nested `values` in which one key is set. `override` is `a.b=value`, with the value in YAML.

    `null` removes a section. A value that is `${NAME}` is read from that environment variable.
    """
    dotted_key, equals, text = override.partition("=")
    names = dotted_key.strip().split(".")
    if not equals or not all(names):
        raise InputError(f"--set {dotted_key} is not of the form a.b=value.")
    result = dict(values)
    section = result
    for name in names[:-1]:
        subsection = section.get(name) or {}
        if not isinstance(subsection, dict):
            raise InputError(f"--set {dotted_key}: `{name}` is a value and has no keys.")
        section[name] = dict(subsection)  # a copy: through a YAML anchor, one section may stand in two places
        section = section[name]
    given = _from_environment(text, dotted_key)
    # As YAML, a key of digits would become a number, and lose its leading zeros.
    is_key = is_secret_name(names[-1]) and given.isalnum() and given not in ("null", "true", "false")
    value = given if is_key else parse_yaml(given, f"--set {dotted_key}")
    if value is None and isinstance(section.get(names[-1]), dict):
        del section[names[-1]]
    else:
        section[names[-1]] = value
    return result


def with_secrets_set_aside(overrides: Sequence[str]) -> list[str]:
    """Overrides that are fit to store and print. A value that holds a secret becomes `${NAME}`.

    That variable is set in this process, and so in those that it starts.
    """
    safe = []
    for override in overrides:
        key, _, text = override.partition("=")
        setting = {} if _VARIABLE.fullmatch(text) else with_override({}, override)
        if repr(without_secrets(setting)) != repr(setting):
            remember_secrets(setting)
            variable = "RLHF_" + re.sub(r"\W", "_", key.strip()).upper()
            os.environ[variable] = text
            override = f"{key}=${{{variable}}}"
        safe.append(override)
    return safe


def _from_environment(text: str, key: str) -> str:
    variable = _VARIABLE.fullmatch(text)
    if variable and variable[1] not in os.environ:
        raise InputError(
            f"--set {key} takes its value from the environment variable {variable[1]}, which is not set. "
            "Set it, or put the value itself after the `=`: a secret is not stored."
        )
    return os.environ[variable[1]] if variable else text


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last, and aliases that multiply without limit."""

    def construct_document(self, node: yaml.Node) -> Any:
        unvisited = [node]
        for _ in range(MAX_VALUES):
            if not unvisited:
                return super().construct_document(node)
            visited = unvisited.pop()
            if isinstance(visited, yaml.MappingNode):
                unvisited += [child for pair in visited.value for child in pair]
            elif isinstance(visited, yaml.SequenceNode):
                unvisited += visited.value
            if len(unvisited) > MAX_VALUES:
                break
        raise yaml.MarkedYAMLError(problem=f"with its aliases written out, it has over {MAX_VALUES:,} values")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
