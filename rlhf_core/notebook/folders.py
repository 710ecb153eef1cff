"""The folders of the Python API's work: a temporary one for each call, and the user's `output`."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rlhf_core.console import ConsoleReporter
from rlhf_core.errors import InputError, brief
from rlhf_core.models.source import NOTES_FILE, ModelSource, model_files
from rlhf_core.stages.setup import Workdir


def output_folder(output: str | Path, inputs: Sequence[ModelSource]) -> Path:
    """Check, before any training, that a model may be saved there.

    It may replace an earlier result, as when a cell is run again. It never replaces an input or anyone else's files.
    """
    folder = Path(output).expanduser().resolve()
    if any(source.folder.resolve() == folder for source in inputs):
        raise InputError(f"`output` is {output}, which holds a model that this call reads. Give another folder.")
    if folder.exists() and not _is_empty_or_an_earlier_result(folder):
        raise InputError(f"`output` is {output}, which already holds other files. Give a new folder.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"`output` is {output}, which cannot be made ({brief(error)}).") from error
    return folder


def _is_empty_or_an_earlier_result(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    files = {path for path in folder.rglob("*") if path.is_file()}
    return not files or ((folder / NOTES_FILE).exists() and files <= set(model_files(folder)))


@contextmanager
def temporary_workdir(reporter: ConsoleReporter, beside: Path | None = None) -> Iterator[Workdir]:
    """A working directory that lasts for one call. Put it `beside` the output, so that a result can be moved there."""
    with TemporaryDirectory(prefix=".rlhf-", dir=beside.parent if beside else None) as name, closing(reporter):
        folder = Path(name)
        (folder / "output").mkdir()
        yield Workdir(folder, folder / "output", folder / "processes", reporter)


def move_into_place(result: Path, output: Path, workdir: Workdir) -> None:
    """Make the folder `result` the output. An earlier result is set aside, and goes with the working directory."""
    if output.exists():
        output.rename(workdir.folder / "replaced")
    result.rename(output)
