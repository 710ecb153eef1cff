"""A model that was trained with LoRA, stored without the weights that did not change.

The folder holds the model's configuration, tokenizer and notes, and `adapter/`, which PEFT loads. In place of the
weights, `base.json` names the model that the adapter goes on top of. `merge_into_base` makes a plain model of the two.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf_core.distributed.group import ALONE, Group
from rlhf_core.distributed.sharding import local, part_like, whole
from rlhf_core.errors import InputError, require_format
from rlhf_core.models.adapters import ADAPTER_NAME
from rlhf_core.models.storage.classes import classifier_class, policy_class
from rlhf_core.models.storage.files import ADAPTER_CONFIG, BASE_FILE, model_files
from rlhf_core.models.storage.loading import load, load_config
from rlhf_core.models.storage.saving import save_config, save_weights
from rlhf_core.models.storage.source import ModelSource, read_notes
from rlhf_core.runtime.atomic import remove

FORMAT = 1
ADAPTER_FOLDER = "adapter"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."


def base_of(folder: Path) -> str | None:
    """The identity of the model that the adapter in `folder` goes on top of. None if the folder is a whole model."""
    path = folder / BASE_FILE
    if not path.exists():
        return None
    stored = json.loads(path.read_text())
    require_format(stored["format"], FORMAT, str(path))
    return stored["base"]


def write_base(folder: Path, identity: str) -> None:
    (folder / BASE_FILE).write_text(json.dumps({"format": FORMAT, "base": identity}) + "\n")


def save_adapter(model: Any, base: str, folder: Path, group: Group, dtype: torch.dtype) -> None:
    """Save the weights that are trained: the adapters, and a reward model's head. All processes call this together."""
    weights = {name: whole(weight).to("cpu", dtype).contiguous() for name, weight in _trained_weights(model).items()}
    if not group.is_main:
        return
    # PEFT's configuration does not name the base, so that the folder is the same on every machine.
    config = model.peft_config[ADAPTER_NAME].to_dict() | {"base_model_name_or_path": None, "task_type": "CAUSAL_LM"}
    if not model.can_generate():
        heads = {name.removeprefix(PEFT_PREFIX).rpartition(".")[0] for name in weights if ".lora_" not in name}
        config |= {"task_type": "SEQ_CLS", "modules_to_save": heads}
    write_adapter(folder, config, weights)
    write_base(folder, base)
    save_config(model, folder, dtype)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def write_adapter(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    adapter = folder / ADAPTER_FOLDER
    adapter.mkdir(parents=True, exist_ok=True)
    (adapter / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted))
    save_file(weights, adapter / ADAPTER_WEIGHTS)


def read_adapter(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """PEFT's configuration and the weights."""
    adapter = folder / ADAPTER_FOLDER
    return json.loads((adapter / ADAPTER_CONFIG).read_text()), load_file(adapter / ADAPTER_WEIGHTS)


@torch.no_grad()
def load_adapter(model: Any, folder: Path) -> None:
    """Copy the weights that `save_adapter` wrote into a model that has adapters of the same form."""
    _, weights = read_adapter(folder)
    parameters = {_peft_name(name): parameter for name, parameter in model.named_parameters()}
    for name, weight in weights.items():
        local(parameters[name]).copy_(part_like(weight, parameters[name]))


def as_plain_model(folder: Path, base: ModelSource, scratch: Path) -> Path:
    """`folder` itself if it is a whole model. Otherwise a folder inside `scratch`, with its adapter merged in."""
    if base_of(folder) is None:
        return folder
    merged = scratch / ".merged"
    remove(merged)
    merge_into_base(folder, base, merged)
    return merged


def merge_into_base(folder: Path, base: ModelSource, output: Path) -> None:
    """Write, as a plain model in `output`, the base with the adapter in `folder` merged in."""
    from peft import LoraConfig, inject_adapter_in_model

    config = load_config(str(folder), folder)
    if read_notes(folder, "reward"):
        model = load(classifier_class, base, num_labels=config.num_labels, ignore_mismatched_sizes=True).model
    else:
        model = load(policy_class, base).model
    lora = LoraConfig.from_pretrained(str(folder / ADAPTER_FOLDER))
    heads = lora.modules_to_save or ()
    lora.modules_to_save = None  # they are overwritten where they are
    lora.task_type = None
    with torch.random.fork_rng(devices=[]):
        inject_adapter_in_model(lora, model, ADAPTER_NAME)
    for name, parameter in model.named_parameters():
        if ".lora_" in name or name.rpartition(".")[0] in heads:
            parameter.data = parameter.data.float()
    try:
        load_adapter(model, folder)
    except (KeyError, RuntimeError) as error:
        raise InputError(f"The adapter in {folder} does not fit its base, {base.name} ({error}).") from error

    save_weights(model, output, ALONE, config.dtype, computed_in=config.dtype)
    for path in model_files(folder):
        if path.name != BASE_FILE:
            shutil.copyfile(path, output / path.name)


def _trained_weights(model: Any) -> dict[str, Tensor]:
    return {_peft_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}


def _peft_name(name: str) -> str:
    return PEFT_PREFIX + name.replace(f".{ADAPTER_NAME}.", ".")
