"""Running a user's Python file apart from all others, and finding the files that it is made from.

Two judges may each have a `helpers.py` beside them, and Python keeps only one module of a name. So each file gets a
package of its own, in which its local imports are looked up.
"""

import ast
import builtins
import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf_core.runtime.hashing import digest, hash_file
from rlhf_core.runtime.opened_files import watching_files

_packages: dict[str, "PrivatePackage"] = {}
_put_on_the_path: set[str] = set()  # the entries of `sys.path` that users' files have added


class PrivatePackage:
    """A user's file and the modules that it imports from beside it, or from folders that it puts on `sys.path`."""

    def __init__(self, file: Path) -> None:
        self.name = f"rlhf_plugin_{digest(str(file.resolve()))[:12]}"
        self.file = file
        self.folders = [str(file.resolve().parent)]
        self.module: ModuleType | None = None
        self._imported: set[Path] = set()  # while the file ran, by names that it may have computed
        self._read: set[Path] = set()  # the other files that it read then, such as its settings
        self._hashes: dict[Path, str] = {}
        self._path_before: list[str] | None = None  # `sys.path`, while the file is running

    @classmethod
    def of(cls, file: Path) -> "PrivatePackage":
        """The file's package, which lasts as long as the process."""
        new = cls(file)
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        return _packages.setdefault(new.name, new)

    def sources(self) -> set[Path]:
        """The file, every local module that it imports, and the local files that they read as they are imported."""
        shared = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
        code = imported_files([self.file.resolve(), *filter(Path.is_file, self._imported)], [*self.folders, *shared])
        return code | set(filter(Path.is_file, self._read))

    def load(self) -> ModuleType:
        """Run the file, unless it has run already and none of its sources has been edited since."""
        if self.module is None or self._hashes != {path: hash_file(path) for path in self.sources()}:
            self.module = None
            self.module = self._run()
            self._hashes = {path: hash_file(path) for path in self.sources()}
        return self.module

    def _run(self) -> ModuleType:
        for name in [name for name in sys.modules if name.partition(".")[0] == self.name]:
            del sys.modules[name]
        importlib.invalidate_caches()
        module = sys.modules[self.name] = ModuleType(self.name)
        vars(module).update(__file__=str(self.file), __package__=self.name, __path__=self.folders)
        self._imported = set()
        # A file that adds a folder must be seen to do so, even if another file has added it before.
        by_others = [entry for entry in sys.path if entry in _put_on_the_path]
        sys.path[:] = before = self._path_before = [entry for entry in sys.path if entry not in by_others]
        try:
            with watching_files() as opened:
                self.exec_module(module)
        finally:
            self._path_before = None
            _put_on_the_path.update(set(sys.path) - set(before))
            sys.path += [entry for entry in by_others if entry not in sys.path]
        self._read = opened.only_read_in(self.folders)
        return module

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make the empty module. With `exec_module`, this makes the object a loader."""

    def exec_module(self, module: ModuleType) -> None:
        """Run a module's source, with this package's way of importing. Cached bytecode can be stale after an edit."""
        file = Path(module.__file__ or "")
        if self._path_before is not None:
            self._imported.add(file.resolve())
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """What an `import` statement in the user's code calls."""
        is_from_c = fromlist == []  # as for `pickle`, which then looks the plain name up in `sys.modules`
        if level or is_from_c or not self._is_local(name):
            with nullcontext() if level else watching_files():  # what a library reads is not the user's
                module = builtins.__import__(name, globals, locals, fromlist, level)
            return self._own_importlib() if module is importlib else module
        module = builtins.__import__(f"{self.name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{name.partition('.')[0]}"]

    def _own_importlib(self) -> ModuleType:
        """`importlib`, with an `import_module` that finds local modules as the statement does."""

        def import_module(name: str, package: str | None = None) -> ModuleType:
            return importlib.import_module(f"{self.name}.{name}" if self._is_local(name) else name, package)

        module = ModuleType("importlib")
        vars(module).update(import_module=import_module, __getattr__=lambda name: getattr(importlib, name))
        return module

    def _is_local(self, name: str) -> bool:
        if self._path_before is not None:
            added = [str(Path(entry).resolve()) for entry in sys.path if entry not in self._path_before]
            self.folders[:0] = [folder for folder in added if folder not in self.folders and "-packages" not in folder]
        return _local_folder(name.partition(".")[0], self.folders) is not None


class _Finder:
    """Tells Python that the modules inside a private package are loaded by that package."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package = _packages.get(name.partition(".")[0])
        spec = PathFinder.find_spec(name, path) if package else None
        if spec and str(spec.origin).endswith(".py"):
            spec.loader = package  # type: ignore[assignment]
        return spec


def imported_files(files: Iterable[Path], folders: Sequence[str]) -> set[Path]:
    """The files, and those that their code imports from the `folders` or by relative imports, directly or not."""
    found: set[Path] = set()
    unread = list(files)
    while unread:
        file = unread.pop()
        if file in found:
            continue
        found.add(file)
        for level, name in _imports(file.read_bytes()):
            parts = name.split(".")
            folder = file.parents[level - 1] if level else _local_folder(parts[0], folders)
            if folder:
                unread += _files_of(folder, parts)
    return found


def _files_of(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    """Yield the files that importing a dotted name runs: its packages' `__init__.py`, and its module."""
    for part in parts:
        candidates = (folder / part / "__init__.py", folder / f"{part}.py")
        yield from [path for path in candidates if path.is_file()][:1]
        folder = folder / part


def _local_folder(name: str, folders: Sequence[str]) -> Path | None:
    """The first of the folders that holds this top-level module. None if an installed one has the name."""
    if not name or name in sys.stdlib_module_names or name in ("rlhf_core", "rlhf_pipeline"):
        return None
    for folder in map(Path, folders):
        if (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py")) or any(folder.glob(f"{name}/*/*.py")):
            installed = PathFinder.find_spec(name, [entry for entry in sys.path if entry.endswith("-packages")])
            return None if installed else folder
    return None


@cache
def _imports(source: bytes) -> list[tuple[int, str]]:
    """The dots in front and the dotted name of all that some code may import, also inside its functions."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # running the file reports it
        return []
    imports = []
    for node in nodes:
        match node:
            case ast.Import(names=names):
                imports += [(0, alias.name) for alias in names]
            case ast.ImportFrom(module=module, names=names, level=level):
                imports += [(level, f"{module}.{alias.name}" if module else alias.name) for alias in names]
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    imports.append((0, name))
    return imports
