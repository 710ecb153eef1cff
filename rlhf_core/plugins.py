"""Registries of judges, objectives and generators, and loading the ones that users write.

A recipe names a built-in by a word, such as `rloo`. It names a plug-in by a target: `FILE.py:NAME`, or
`package.module:NAME`. A registry holds each built-in as a target too, so both are loaded in the same way. Nothing is
imported until it is asked for, which lets a recipe be read without torch.
"""

import os
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationInfo

from rlhf_core.errors import InputError, brief
from rlhf_core.runtime.hashing import digest, hash_file
from rlhf_core.runtime.user_modules import PrivatePackage, imported_files
from rlhf_core.settings import locate

_TARGET = re.compile(r"(?:.+\.py|\w+(?:\.\w+)*):\w+")


@dataclass(frozen=True)
class Plugin:
    """A class or a function that a target names."""

    value: Any
    name: str  # for messages, such as `judge.py:Brevity`
    identity: str  # its name and a hash of its file and its local imports, so that an edit makes results stale
    file: Path


class PluginRegistry:
    """The built-ins of one seam, by their names in a recipe."""

    def __init__(self, noun: str, built_ins: Mapping[str, str]) -> None:
        """`noun` is what messages call an entry, such as "algorithm". `built_ins` gives each name's target."""
        self.noun = noun
        self.built_ins = dict(built_ins)

    def require_known(self, name: str) -> None:
        """Raise ValueError, as a validator of settings should, unless `name` is a built-in or a target."""
        if name not in self.built_ins and not is_target(name):
            raise ValueError(
                f"{name!r:.40} is no {self.noun}. Give one of {', '.join(self.built_ins)}, or your own as FILE.py:NAME."
            )

    def load(self, name: str) -> Plugin:
        """Import the built-in of that name, or the plug-in at that target."""
        return load_plugin(self.built_ins.get(name, name))


def is_target(text: str) -> bool:
    """Whether the text has the form `FILE.py:NAME` or `package.module:NAME`."""
    return _TARGET.fullmatch(text) is not None


def locate_target(target: str, info: ValidationInfo) -> str:
    """Make the file of a recipe's `FILE.py:NAME` absolute. Anything else is returned as it is."""
    place, _, name = target.rpartition(":")
    if not place.endswith(".py"):
        return target
    return f"{locate(place, info)}:{name}"


def without_folder(target: str) -> str:
    """A target with its file's folder left out, for keys that must not change when a project is moved."""
    place, _, name = target.rpartition(":")
    if not place.endswith(".py"):
        return target
    return f"{Path(place).name}:{name}"


def load_plugin(target: str, expected: str = "function or class") -> Plugin:
    """Import what a target names. A file is run again only if it, or a local module that it imports, is edited.

    `expected` is what the error calls the thing if the file does not define it.
    """
    place, _, name = target.rpartition(":")
    if place.endswith(".py"):
        file = Path(place)
        if not file.is_file():
            raise InputError(f"The file {file} does not exist. In a recipe, a path is relative to the recipe.")
        module, sha256 = _run_file(file)
        shown = file.name
    else:
        module, sha256 = _import(place)
        file = Path(module.__file__ or place)
        shown = place
    value = getattr(module, name, None)
    if not callable(value):
        raise InputError(f"{place} defines no {expected} named '{name}'.")
    return Plugin(value, f"{shown}:{name}", f"{name}@sha256:{sha256}", file)


def at_line(error: BaseException, file: Path) -> str:
    """The words " at line N" for the last line of `file` in the error's traceback, or "" if it has none."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f" at line {lines[-1]}" if lines else ""


@cache
def _import(name: str) -> tuple[ModuleType, str]:
    """A module, and the hash of the code that this process has for it: that of its file, and of its imports."""
    try:
        module = import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The module {name} cannot be imported ({brief(error)}). Install it, or give its file as FILE.py:NAME."
        ) from error
    file = Path(module.__file__ or name)
    if name.startswith("rlhf_core."):
        return module, hash_file(file)
    root = file.parents[name.count(".") + hasattr(module, "__path__")]
    return module, _hash_of_code(file, imported_files([file], [str(root)]))


def _run_file(file: Path) -> tuple[ModuleType, str]:
    """A file's module, and the hash of its code."""
    package = PrivatePackage.of(file)
    try:
        module = package.load()
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} failed on import{at_line(error, file)}: {brief(error)}") from error
    return module, _hash_of_code(file.resolve(), package.sources())


def _hash_of_code(file: Path, sources: set[Path]) -> str:
    """A hash of a file and of the other sources, with their places as seen from it."""
    others = {os.path.relpath(path, file.parent): hash_file(path) for path in sources - {file}}
    return digest(hash_file(file), others) if others else hash_file(file)
