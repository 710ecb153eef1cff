"""The folders of the Python API's work: a temporary one for each call, and the user's `output`."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rlhf_core.errors import InputError, brief
from rlhf_core.models.storage.files import NOTES_FILE, model_files
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.rounds.setup import Workdir
from rlhf_core.runtime.console import ConsoleReporter

RECORD_FILE = ".rlhf-files"  # in an output: the names of the files that were made, which alone may be replaced


def output_folder(output: str | Path, inputs: Sequence[ModelSource]) -> Path:
    """Check, before any training, that a model may be saved there.

    It may replace an earlier result, as when a cell is run again. It never replaces an input or anyone else's files.
    """
    folder = Path(output).expanduser().resolve()
    if any(source.folder.resolve() == folder for source in inputs):
        raise InputError(f"`output` is {output}, which holds a model that this call reads. Give another folder.")
    others = _users_files(folder) if folder.is_dir() else [folder] * folder.exists()
    if others:
        raise InputError(
            f"`output` is {output}, which already holds other files, such as {others[0].name}. Give a new folder."
        )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"`output` is {output}, which cannot be made ({brief(error)}).") from error
    return folder


def _users_files(folder: Path) -> list[Path]:
    """The files in the folder that no earlier call has made."""
    record = folder / RECORD_FILE
    if record.is_file():
        ours = {record, *(folder / name for name in record.read_text(encoding="utf-8").splitlines())}
    else:
        ours = set(model_files(folder)) if (folder / NOTES_FILE).exists() else set()
    return sorted(path for path in folder.rglob("*") if path not in ours and (path.is_symlink() or not path.is_dir()))


@contextmanager
def temporary_workdir(reporter: ConsoleReporter, beside: Path | None = None) -> Iterator[Workdir]:
    """A working directory that lasts for one call. Put it `beside` the output, so that a result can be moved there."""
    with TemporaryDirectory(prefix=".rlhf-", dir=beside.parent if beside else None) as name, closing(reporter):
        folder = Path(name)
        (folder / "output").mkdir()
        yield Workdir(folder, folder / "output", folder / "processes", reporter)


def move_into_place(result: Path, output: Path, workdir: Workdir) -> None:
    """Make the folder `result` the output. An earlier result is set aside, and goes with the working directory.

    Files that the user has put in the output meanwhile stay in it.
    """
    made = sorted(path.relative_to(result).as_posix() for path in result.rglob("*") if path.is_file())
    (result / RECORD_FILE).write_text("".join(f"{name}\n" for name in made), encoding="utf-8")
    users_files = [path.relative_to(output) for path in _users_files(output)]
    replaced = workdir.folder / "replaced"
    if output.exists():
        output.rename(replaced)
    result.rename(output)
    for name in users_files:
        kept = output / (f"{name}.yours" if (output / name).exists() else name)
        kept.parent.mkdir(parents=True, exist_ok=True)
        (replaced / name).rename(kept)
