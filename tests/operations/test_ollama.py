"""Tiny random models in a real Ollama. Their greedy answers show whether the weights and the rotation came across."""

import shutil
import subprocess

import pytest
import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from rlhf_core.generation.ollama.modelfile import write_for_ollama
from rlhf_core.generation.policy import Policy, stored_sampling
from rlhf_core.generation.served_model import ServedModel
from rlhf_core.models.settings import Sampling, Serving
from rlhf_core.models.storage.source import ModelSource
from tests import tiny
from tests.operations.ollama import CHATS, ask_ollama, ask_transformers
from tests.servers import ISOLATED

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# How Qwen and Llama 3 split words. They differ in how many digits go together.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def export(folder, architecture, digits):
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    if digits not in ("apart", "together"):
        split = pre_tokenizers.Split(Regex(WORDS % digits), "isolated")
        steps = [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if digits == "together":
        inner.pre_tokenizer = steps[1]
    special = ["<pad>", "<s>", "<|end|>", "<|start|>"]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    inner.train_from_iterator([turn["content"] for turn in CHATS[1]], trainer)
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="<|end|>", chat_template=TEMPLATE
    )
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "max_position_embeddings": 512}
    rotation = {"rope_type": "default", "rope_theta": 50.0}
    model = tiny.model(
        architecture, vocab_size=len(tokenizer), rope_parameters=rotation, initializer_range=0.1, **sizes
    )
    model.lm_head.weight.data[[0, 1, 3, *range(98, 260)]] = 0  # so that it writes no control token, or half a character
    sampling = Sampling(system='Say "hi".', serving=Serving(max_new_tokens=4))
    Policy(model, tokenizer, sampling, tiny.cpu()).save(folder)
    source = ModelSource(folder.name, folder, "")
    write_for_ollama(folder, ServedModel.of(source, stored_sampling(source)), folder.name)
    return folder


def test_ollama_reads_the_same_tokens_and_writes_the_same_answers(tmp_path):
    if not shutil.which("ollama") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs `ollama`, and a network of its own")
    families = {
        "smollm": ("llama", "apart"),
        "resaved": ("llama", "together"),
        "qwen3": ("qwen3", ""),
        "llama3": ("llama", "{1,3}"),
    }
    folders = [export(tmp_path / name, *family) for name, family in families.items()]
    assert [(folder / "model.gguf").exists() for folder in folders] == [True, True, True, False]
    assert ask_ollama(folders) == [ask_transformers(folder) for folder in folders]
