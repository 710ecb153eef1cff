"""Turning a PEFT adapter and its base into one plain model, which every later step treats like any other."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import cached_assets_path
from safetensors import safe_open

from rlhf_core.errors import InputError, brief
from rlhf_core.models.storage.classes import classifier_class, policy_class
from rlhf_core.models.storage.files import ADAPTER_CONFIG
from rlhf_core.models.storage.loading import load, load_tokenizer, quietly
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.runtime.console import say
from rlhf_core.runtime.hashing import digest

HEAD_WEIGHTS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


def merged_model(adapter: ModelSource, base: ModelSource) -> ModelSource:
    """The base with the adapter merged in. It is made once, and kept in Hugging Face's cache of assets."""
    identity = digest(adapter.identity, base.identity)
    cache = cached_assets_path("rlhf-pipeline", "merged-adapters-2")
    folder = cache / identity
    if not folder.is_dir():
        say(f"  Merging the adapter {adapter.name} into {base.name}.")
        with TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch) / "model"
            _merge(adapter, base, draft)
            if not folder.is_dir():  # another process may have been quicker
                shutil.move(draft, folder)
    return ModelSource(adapter.name, folder, f"sha256:{identity}")


@quietly()
def _merge(adapter: ModelSource, base: ModelSource, folder: Path) -> None:
    from peft import PeftModel

    settings = json.loads((adapter.folder / ADAPTER_CONFIG).read_bytes())
    if settings.get("task_type") == "SEQ_CLS":
        loaded = load(classifier_class, base, num_labels=_label_count(adapter), ignore_mismatched_sizes=True)
    else:
        loaded = load(policy_class, base)
    if _changes_one_of_a_tied_pair(adapter, loaded.model):
        _untie(loaded.model)
    try:
        adapted: Any = PeftModel.from_pretrained(loaded.model.float(), adapter.folder, torch_device="cpu")
        outcome = adapted.load_adapter(adapter.folder, "default", torch_device="cpu")  # only this reports on the keys
        model = adapted.merge_and_unload()
    except Exception as error:
        raise InputError(f"The adapter '{adapter.name}' cannot be merged into {base.name} ({brief(error)}).") from error
    if outcome.missing_keys:
        raise InputError(
            f"The adapter '{adapter.name}' does not fit {base.name}: it lacks {outcome.missing_keys[0]}. Merge it "
            "where it was trained, with `merge_and_unload`, and give the result."
        )

    has_tokenizer = (adapter.folder / "tokenizer_config.json").is_file()
    model.save_pretrained(folder)
    (load_tokenizer(adapter) if has_tokenizer else loaded.tokenizer).save_pretrained(folder)
    for name, content in loaded.processor_files.items():
        (folder / name).write_bytes(content)


def _changes_one_of_a_tied_pair(adapter: ModelSource, model: Any) -> bool:
    """Whether the model's head shares its weights with the embeddings, and the adapter changes either."""
    pair = [model.get_input_embeddings(), model.get_output_embeddings()]
    if pair[1] is None or pair[0].weight is not pair[1].weight:
        return False
    layers = [f".{name}." for name, module in model.named_modules() if module in pair]
    with safe_open(adapter.folder / "adapter_model.safetensors", "pt") as weights:
        names = weights.keys()
    return any(layer in name for name in names for layer in layers)


def _untie(model: Any) -> None:
    """Give the head weights of its own, so that merging an adapter into it leaves the embeddings as they are."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False


def _label_count(adapter: ModelSource) -> int:
    """The number of outputs of the classifier's head that is saved with the adapter."""
    with safe_open(adapter.folder / "adapter_model.safetensors", "pt") as weights:
        names = weights.keys()
        heads = [name for name in names if name.endswith(HEAD_WEIGHTS) and "pre_classifier" not in name]
        if not heads:
            raise InputError(f"The adapter '{adapter.name}' was saved without its scoring head.")
        return weights.get_slice(heads[0]).get_shape()[0]
