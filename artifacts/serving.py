"""What `mlflow.pyfunc.load_model` returns for a stored model. Stored versions name this module, so it must stay."""

import atexit
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pandas as pd
import yaml
from mlflow.artifacts import download_artifacts

import rlhf_core
from rlhf_core.data.prompts import PROMPT_COLUMNS
from rlhf_core.data.rows import column_key
from rlhf_core.errors import InputError
from rlhf_core.models.storage.adapter_folders import as_plain_model
from rlhf_core.models.storage.catalog import find_on_hub
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.runtime.atomic import remove
from rlhf_pipeline.artifacts.versions.hashing import FLAVOURS_FILE
from rlhf_pipeline.artifacts.versions.models import pinned_hub_model


@dataclass(frozen=True)
class ServedPolicy:
    policy: Any

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> list[str]:
        """One answer for each prompt, decoded as the model was tested."""
        options = {name: value for name, value in (params or {}).items() if value >= 0}
        return self.policy.generate([_as_prompt(row) for row in _as_rows(model_input)], **options)


@dataclass(frozen=True)
class ServedReward:
    reward: Any

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> list[float | None]:
        """The normalised reward of each row, which has a `prompt` or `messages`, and a `response`."""
        rows = _as_rows(model_input)
        if not all(isinstance(row, dict) and "response" in row for row in rows):
            raise InputError("A reward model takes rows that each have a `prompt` and a `response`.")
        prompts = [{name: value for name, value in row.items() if name != "response"} for row in rows]
        return self.reward.score(prompts, [row["response"] for row in rows])


def _as_prompt(row: Any) -> Any:
    """A row that has one text and nothing else is that text, whatever its column is called."""
    if not isinstance(row, dict | list):
        return row
    cells = list(row.values() if isinstance(row, dict) else row)
    if len(cells) == 1 and isinstance(cells[0], str):
        return cells[0]
    if isinstance(row, dict) and not any(column_key(str(name)) in PROMPT_COLUMNS for name in row):
        raise InputError(f"Give one column of texts, or call one `prompt` or `messages`. These are {list(row)}.")
    return row


def _as_rows(model_input: Any) -> list[Any]:
    """A list with an entry for each prompt, from any of the forms in which MLflow passes input on."""
    if isinstance(model_input, pd.DataFrame):
        return model_input.to_dict("records")
    if isinstance(model_input, Mapping):
        columns = {name: _plain(value) for name, value in model_input.items()}
        has_several_rows = isinstance(columns.get("prompt"), list) or all(map(_is_column_of_texts, columns.values()))
        return pd.DataFrame(columns).to_dict("records") if has_several_rows else [columns]
    rows = _plain(model_input)
    if isinstance(rows, str):
        return [rows]
    return [{name: _plain(value) for name, value in row.items()} if isinstance(row, dict) else row for row in rows]


def _is_column_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(cell, str) for cell in value)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | pd.Series) else value


def _load_pyfunc(path: str) -> ServedPolicy | ServedReward:
    """MLflow calls this by its name."""
    folder = Path(path)
    metadata = yaml.safe_load((folder / FLAVOURS_FILE).read_text())["metadata"]
    if "base" in metadata:
        folder = _merged(folder, metadata["base"])
    hub_model = pinned_hub_model(folder, str(folder))
    if hub_model:
        folder = hub_model.folder
    if metadata["kind"] == "policy":
        return ServedPolicy(rlhf_core.load_policy(folder))
    return ServedReward(rlhf_core.load_reward(folder))


def _merged(folder: Path, base: Mapping[str, str]) -> Path:
    """A plain model of a stored adapter and its base, in a folder that is removed when the process ends."""
    if "uri" in base:
        source = ModelSource(base["uri"], Path(download_artifacts(base["uri"])), base["uri"])
    else:
        source = find_on_hub(base["model"], base["commit"])
    scratch = Path(mkdtemp(prefix="rlhf-"))
    atexit.register(remove, scratch)
    return as_plain_model(folder, source, scratch)
