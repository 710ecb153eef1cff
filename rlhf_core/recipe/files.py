"""A judge or a rival that is given in a file of its own, and not in a recipe."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rlhf_core.credentials import remember_secrets
from rlhf_core.data.formats.sources import is_data_file, require_source
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rival_settings import AnyRival, Rival, StoredRival
from rlhf_core.judges.settings import Automatic
from rlhf_core.recipe.overrides import read_yaml
from rlhf_core.settings import describe_errors


def load_judge_file(path: Path) -> Automatic:
    """Read and check a YAML file with the keys of one judge, as they would stand in a recipe."""
    return _load_section(path, Automatic, "judge")


def rival_in_file(name: str) -> AnyRival | None:
    """The rival whose keys, or whose answers, are in the file of this name. None if it names neither kind of file."""
    if name.endswith((".yaml", ".yml")):
        return _load_section(Path(name), Rival, "rival")
    if not is_data_file(name):
        return None
    rival = StoredRival(answers=str(Path(name).expanduser().absolute()))
    require_source(rival.source)
    return rival


def _load_section(path: Path, section: Any, what: str) -> Any:
    values = read_yaml(path, what)
    remember_secrets(values)
    try:
        return TypeAdapter(section).validate_python(values, context={"folder": path.resolve().parent, "overrides": ()})
    except ValidationError as error:
        raise InputError(f"{path}: {describe_errors(error)}") from None
