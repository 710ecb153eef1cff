"""Which of the files in a folder make up its model. Only those are hashed, stored and exported."""

import filecmp
import json
import re
from pathlib import Path

from rlhf_core.runtime.user_modules import imported_files

NOTES_FILE = "rlhf.json"
MEMBER = "member-"  # an ensemble keeps each of its models in a subfolder: member-1, member-2 and so on
ADAPTER_CONFIG = "adapter_config.json"  # marks a folder that PEFT saved
BASE_FILE = "base.json"  # marks a stored model that holds only its adapter
WEIGHTS_INDEX = "model.safetensors.index.json"

_CONFIGS = "config.json generation_config.json tokenizer_config.json".split()
_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors", WEIGHTS_INDEX, "adapter_model.safetensors"]
PROCESSORS = "preprocessor_config.json processor_config.json video_preprocessor_config.json".split()
# The names under which the tokenizers of transformers keep their vocabularies and templates.
_TOKENIZER = """
    tokenizer.json special_tokens_map.json added_tokens.json chat_template.jinja chat_template.json vocab.json vocab.txt
    merges.txt tokenizer.model spiece.model spm.model sentencepiece.model sentencepiece.bpe.model tekken.json
    tiktoken.model *.tiktoken entity_vocab.json word_shape.json word_pronunciation.json emoji.json dict.txt
""".split()
_PATTERNS = [NOTES_FILE, BASE_FILE, ADAPTER_CONFIG, *_CONFIGS, *_WEIGHTS, *PROCESSORS, *_TOKENIZER]


def model_files(folder: Path) -> list[Path]:
    """The files that transformers or this package reads to load the model, or each member of an ensemble."""
    files: set[Path] = set()
    for model_folder in [folder, *folder.glob(f"{MEMBER}*")]:
        files.update(path for pattern in _PATTERNS for path in model_folder.glob(pattern))
        files.update(_named_weights(model_folder), _custom_code(model_folder))
    return sorted(filter(Path.is_file, files))


def have_the_same_weights(folder: Path, other: Path) -> bool:
    """Whether two models' files of weights are the same, byte for byte."""
    first, second = ([path for path in model_files(one) if path.suffix == ".safetensors"] for one in (folder, other))
    return len(first) == len(second) and all(
        filecmp.cmp(a, b, shallow=False) for a, b in zip(first, second, strict=True)
    )


def has_custom_code(folder: Path) -> bool:
    """Whether the model or its tokenizer is defined by Python files that come with it."""
    configs = [folder / "config.json", folder / "tokenizer_config.json"]
    return any(b'"auto_map"' in path.read_bytes() for path in configs if path.is_file())


def _named_weights(folder: Path) -> list[Path]:
    """The shards that the index names, whatever they are called."""
    index = folder / WEIGHTS_INDEX
    text = index.read_text(encoding="utf-8") if index.is_file() else ""
    return [path for path in folder.glob("*.safetensors") if json.dumps(path.name) in text]


def _custom_code(folder: Path) -> list[Path]:
    """The Python files that the configuration names, those that they import, and their vocabularies."""
    if not has_custom_code(folder):
        return []
    configs = b"".join(path.read_bytes() for path in folder.glob("*config.json") if path.name in _PATTERNS)
    named = [path for path in folder.glob("*.py") if re.search(rf'["-]{re.escape(path.stem)}\.'.encode(), configs)]
    code = [path for path in imported_files(named, []) if path.parent == folder]
    tokenizers = [text for path in code if b"vocab_files_names" in (text := path.read_bytes())]
    quoted = {name.decode() for text in tokenizers for name in re.findall(rb"""["']([\w.-]+\.\w+)["']""", text)}
    return code + [folder / name for name in quoted]
