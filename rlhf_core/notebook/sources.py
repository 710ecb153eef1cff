"""Finding the models and the rivals that the Python API is given."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from rlhf_core.errors import InputError
from rlhf_core.evaluation.rival_settings import AnyRival, LocalRival, Rival, StoredRival
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.notebook.arguments import validated
from rlhf_core.notebook.models import LoadedPolicy
from rlhf_core.recipe.files import rival_in_file

Model = str | Path | LoadedPolicy  # a folder, a Hub id, or what `load_policy` or `train_policy` returned


class KnownModels(ModelCatalog):
    """Finds models that are already resolved by their names, even if the working directory has changed since."""

    def __init__(self, sources: Sequence[ModelSource]) -> None:
        self._sources = {source.name: source for source in sources}

    def resolve(self, name: str) -> ModelSource:
        return self._sources.get(name) or super().resolve(name)


def source_of(model: Model) -> ModelSource:
    if isinstance(model, LoadedPolicy):
        return model.source
    if not isinstance(model, str | Path):
        raise InputError(
            f"The model is a {type(model).__name__}. Give a folder or a Hub id; `save_pretrained` makes one."
        )
    source = ModelCatalog().resolve(str(model))
    return replace(source, folder=source.folder.absolute())


def contenders_in(given: Sequence[Model | Mapping[str, Any]]) -> dict[str, ModelSource | AnyRival]:
    """Each policy's files or rival's settings, under a name of its own. There must be several, all different."""
    problem = "Give a list of two or more different policies to compare."
    if isinstance(given, str | Path | LoadedPolicy | Mapping) or len(given) < 2:
        raise InputError(problem)
    found = [_contender(one) for one in given]
    identities = [one.folder.resolve() if isinstance(one, ModelSource) else repr(one) for one in found]
    if len(set(identities)) < len(found):
        raise InputError(problem)
    source_names = [one.name for one in found if isinstance(one, ModelSource)]
    named: dict[str, ModelSource | AnyRival] = {}
    for number, one in enumerate(found, 1):
        if not isinstance(one, ModelSource):
            name = _name_of(one)
            named[f"{name} ({number})" if name in (*named, *source_names) else name] = one
        elif len(set(source_names)) < len(source_names):  # one relative path, from two working directories
            named[str(one.folder)] = replace(one, name=str(one.folder))
        else:
            named[one.name] = one
    return named


def _contender(given: Model | Mapping[str, Any]) -> ModelSource | AnyRival:
    if isinstance(given, Mapping):
        keys = {key: value.folder if isinstance(value, LoadedPolicy) else value for key, value in given.items()}
        keys = {key: str(value) if isinstance(value, Path) else value for key, value in keys.items()}
        return validated(cast("type[AnyRival]", Rival), keys)
    if isinstance(given, str | Path) and (rival := rival_in_file(str(given))):
        return rival
    return source_of(given)


def _name_of(rival: AnyRival) -> str:
    if isinstance(rival, StoredRival):
        return Path(rival.answers).name
    name = Path(rival.model).name if isinstance(rival, LocalRival) else rival.model
    return f"{name}, prompted" if rival.system else name
