"""Real transformers models, a few thousand parameters each, and a recipe that they can learn in seconds."""

import itertools
import json
from pathlib import Path

import torch
import transformers as hf
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.episodes.play import play
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import Sampling

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<end>", "<sep>"]
WORDS = "good bad the a film book play song meal is was very so and user assistant system red blue old new".split()
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 128}
EXPERTS = {"num_experts_per_tok": 2}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SCALED_BY_POSITION = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "llama_4_scaling_beta": 0.5,
    "original_max_position_embeddings": 4,
}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": SLIDING["layer_types"] * 2,
    "sliding_window": 4,
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 128,
    "final_logit_softcapping": 2.0,
}
QWEN_3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
ARCHITECTURES = {
    "gpt2": (hf.GPT2Config, {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}),
    "llama": (hf.LlamaConfig, GROUPED),
    "qwen2": (hf.Qwen2Config, GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": (hf.Qwen3Config, GROUPED | {"head_dim": 8}),
    "gemma2": (
        hf.Gemma2Config,
        GROUPED | {"head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "granite": (hf.GraniteConfig, GROUPED | {"logits_scaling": 4.0}),
    "mistral": (hf.MistralConfig, GROUPED | {"sliding_window": 4}),
    "ministral3": (hf.Ministral3Config, GROUPED | {"head_dim": 8, "rope_parameters": SCALED_BY_POSITION}),
    "qwen3_moe": (hf.Qwen3MoeConfig, GROUPED | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}),
    "gemma3_text": (hf.Gemma3TextConfig, GROUPED | SLIDING | {"head_dim": 8}),
    "gemma4_text": (hf.Gemma4TextConfig, GROUPED | GEMMA_4),
    "qwen3_5_text": (hf.Qwen3_5TextConfig, GROUPED | QWEN_3_5),
    "lfm2": (hf.Lfm2Config, GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
    "gpt_oss": (hf.GptOssConfig, GROUPED | SLIDING | EXPERTS | {"head_dim": 8, "num_local_experts": 4}),
    "cohere": (hf.CohereConfig, GROUPED | {"logit_scale": 0.5}),
    "mamba": (hf.MambaConfig, {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "gpt_neox": (hf.GPTNeoXConfig, SIZES | {"max_position_embeddings": 128}),
    "bloom": (hf.BloomConfig, {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "bert": (hf.BertConfig, SIZES | {"max_position_embeddings": 128}),
}
# In bf16, a frozen model's layers are cast only if they are over 64 wide. "wide-llama" and its like are.
WIDE = {"hidden_size": 96, "intermediate_size": 128, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 24}
ARCHITECTURES["wide-gpt2"] = (hf.GPT2Config, ARCHITECTURES["gpt2"][1] | {"n_embd": 96})
for _name in ("llama", "qwen2", "qwen3", "gemma2"):
    _config, _sizes = ARCHITECTURES[_name]
    ARCHITECTURES[f"wide-{_name}"] = (_config, _sizes | WIDE)


def on(device, **settings):
    return Hardware(HardwareSettings(**{"device": device, "precision": "fp32"} | settings))


def cpu(**settings):
    return on("cpu", **settings)


def tokenizer(words=WORDS, *, chat=False, pad="<pad>", padding_side="right"):
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate([*SPECIAL, *words])}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <sep> $B:1", special_tokens=[("<s>", 1), ("<sep>", 5)]
    )
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "<sep>", "pad_token": pad}
    made = hf.PreTrainedTokenizerFast(tokenizer_object=inner, padding_side=padding_side, **named)
    made.add_special_tokens({"additional_special_tokens": ["<end>"]})
    made.chat_template = TEMPLATE if chat else None
    return made


def configuration(architecture, **options):
    config, sizes = ARCHITECTURES[architecture]
    ids = {"vocab_size": len(SPECIAL) + len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return config(**sizes | ids | {"initializer_range": 0.2} | options)


def model(architecture="gpt2", kind=hf.AutoModelForCausalLM, seed=0, **options):
    torch.manual_seed(seed)
    return kind.from_config(configuration(architecture, **options), attn_implementation="eager").eval()


def multimodal(family):
    """A text model inside its wrapper, beside a vision tower that has more parameters than it."""
    vision = {"hidden_size": 32, "intermediate_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 2}
    patches = {"image_size": 16, "patch_size": 8}
    wrapper, text, options = {
        "gemma3": (hf.Gemma3Config, "gemma3_text", {"vision_config": vision | patches, "mm_tokens_per_image": 4}),
        "gemma4": (hf.Gemma4Config, "gemma4_text", {"vision_config": vision | {"position_embedding_size": 16}}),
        "mistral3": (hf.Mistral3Config, "mistral", {"vision_config": vision | patches | {"model_type": "pixtral"}}),
        "qwen3_5": (
            hf.Qwen3_5Config,
            "qwen3_5_text",
            {"vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}},
        ),
    }[family]
    torch.manual_seed(0)
    return hf.AutoModelForImageTextToText.from_config(wrapper(text_config=configuration(text), **options)).eval()


def classifier(architecture="gpt2", **options):
    return model(architecture, hf.AutoModelForSequenceClassification, **{"num_labels": 1} | options)


def policy(architecture="gpt2", *, hardware=None, trainable=False, chat=False, seed=0, **sampling):
    sampling = Sampling(**{"max_new_tokens": 8} | sampling)
    return Policy(
        model(architecture, seed=seed), tokenizer(chat=chat), sampling, hardware or cpu(), trainable=trainable
    )


def replies(policy, prompts, seed, **options):
    return [episode.reply for episode in play(policy, prompts, seed, **options)]


def save(folder, network, words=None):
    network.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def prompts(count):
    return [" ".join(words) for words in itertools.islice(itertools.product(WORDS[2:11], repeat=3), count)]


NO_GUARDS = dict.fromkeys(GuardSettings.model_fields)
# For a policy that must learn from `write_pairs`. Those answers have one or two words, and the policy's are words in
# any order, so a hardened reward takes them all for scrambled text.
ANY_RISE = dict.fromkeys(["empty", "gibberish", "repetition"], 1)
UNHARDENED = {"learning_rate": 0.003, "epochs": 3, "harden": False, "gate": {"probes": ANY_RISE}}
JUDGE = """
def score(prompts, responses):
    return [text.split().count("good") - text.split().count("bad") for text in responses]
"""


def write_pairs(path, count, *, chosen="good", rejected="bad"):
    """Half are won by the longer answer."""
    rows = [
        {"prompt": prompt, "chosen": f" {'so ' * (i % 2)}{chosen}", "rejected": f" {'very ' * (1 - i % 2)}{rejected}"}
        for i, prompt in enumerate(prompts(count))
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_project(folder, **changes):
    """A policy, prompts, a judge that likes the word "good", and a recipe. Returns the recipe's path."""
    folder = Path(folder)
    save(folder / "policy", model(initializer_range=0.05))
    (folder / "prompts.txt").write_text("\n".join(prompts(500)))
    (folder / "judge.py").write_text(JUDGE)
    recipe = {
        "name": "tiny",
        "policy": {"model": "policy", "serving": {"temperature": 1, "max_new_tokens": 6}},
        "prompts": {"source": "prompts.txt"},
        "split": {"heldout": 0.2, "test": 0.3},
        "collect": {"prompts": 256, "responses": 4, "judge": {"kind": "function", "function": "judge.py:score"}},
        "reward": {"learning_rate": 0.003, "epochs": 3},
        "optimize": {"steps": 8, "max_new_tokens": 6, "learning_rate": 0.003, "checkpoint_every": 2},
        "gold": {"every": 4, "prompts": 64, "guards": NO_GUARDS},
        "hardware": {"precision": "fp32"},
    }
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump({key: value for key, value in (recipe | changes).items() if value is not None}))
    return path
