"""Models of real shapes with random weights, which cost the same time and memory and need no download of their own."""

from pathlib import Path

import torch
import transformers as hf

from rlhf_core.models.storage.finding import find_model
from rlhf_core.runtime.atomic import atomic_path

PREFIX = "random:"
FOLDER = Path(__file__).resolve().parents[2] / "build" / "random-models"
# They borrow GPT-2's tokenizer, and so have 50,257 tokens where SmolLM2 has 49,152.
TOKENIZER = "distilbert/distilgpt2"
SHAPES = {
    "SmolLM2-135M": {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9},
    "SmolLM2-360M": {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 15},
}


def model_or_stand_in(name: str) -> str:
    """For a name such as `random:SmolLM2-135M`, the folder of that stand-in. Any other name is returned as it is."""
    if not name.startswith(PREFIX):
        return name
    folder = FOLDER / name.removeprefix(PREFIX)
    if not folder.exists():
        shape = SHAPES[folder.name]
        tokenizer = hf.AutoTokenizer.from_pretrained(find_model(TOKENIZER).folder)
        tokenizer.pad_token = tokenizer.eos_token
        config = hf.LlamaConfig(
            **shape,
            num_key_value_heads=shape["num_attention_heads"] // 3,
            vocab_size=len(tokenizer),
            bos_token_id=tokenizer.eos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            tie_word_embeddings=True,
        )
        torch.manual_seed(0)
        with atomic_path(folder) as draft:
            hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(draft)
            tokenizer.save_pretrained(draft)
    return str(folder)
