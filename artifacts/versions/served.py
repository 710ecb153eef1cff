"""Finding how a stored policy is to be served."""

import json
from contextlib import suppress
from typing import Any

from rlhf_core.generation.policy import stored_sampling
from rlhf_core.generation.served_model import ServedModel
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.files import NOTES_FILE
from rlhf_core.models.storage.source import ModelSource
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.connection import connect
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.versions.registry import Registry, Version


def served_model(
    registry: Registry, version: Version, source: ModelSource, asked: Sampling | None = None
) -> ServedModel:
    """A trained policy holds its own settings. An original gets those `asked` for, or those of its last test."""
    was_trained_here = version.origin.inputs.keys() != {"model"} and (source.folder / NOTES_FILE).exists()
    sampling = None if was_trained_here else asked or _as_last_tested(registry, version)
    return ServedModel.of(source, sampling or stored_sampling(source))


def _as_last_tested(registry: Registry, original: Version) -> Sampling | None:
    """Return the `policy` section of the last round that had this original, from the parameters of its run."""
    rounds = Ledger(registry.workspace, Reference.parse(original.ref).name).rounds()
    run_id = next((entry.run_id for entry in reversed(rounds) if entry.original == original.ref), None)
    if run_id is None:
        return None
    keys: dict[str, Any] = {}
    for name, text in connect(registry.workspace).get_run(run_id).data.params.items():
        section, key, inner = [*name.split(".", 2), "", ""][:3]
        if section == "policy" and key in Sampling.model_fields:
            value = text if key == "system" else _value_of(text)
            keys[key] = keys.get(key, {}) | {inner: value} if inner else value
    return Sampling(**keys)


def _value_of(parameter: str) -> Any:
    """A text is logged as it is, and anything else as JSON."""
    with suppress(ValueError):
        return json.loads(parameter)
    return parameter
