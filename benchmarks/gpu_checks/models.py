"""Randomly initialised models, made-up prompts, and the padded forward that ours is compared with."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.generation.policy import Policy
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import Sampling

IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = IDS | {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SMALL | {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
SMALL_LLAMA = hf.LlamaConfig(**GROUPED)
SMALL_SPEAKER = hf.LlamaConfig(**GROUPED | {"initializer_range": 0.02})
SMALL_BERT = hf.BertConfig(**SMALL)
SMALL_DECODERS = [
    hf.GPT2Config(**SMALL, initializer_range=0.1),
    SMALL_LLAMA,
    hf.Qwen2Config(**GROUPED, use_sliding_window=True, sliding_window=5, max_window_layers=1),
    hf.Qwen3Config(**GROUPED),
    hf.Gemma2Config(**GROUPED, sliding_window=5, attn_logit_softcapping=1.0, final_logit_softcapping=3.0),
]
LARGE_LLAMA = hf.LlamaConfig(
    **IDS,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    tie_word_embeddings=True,
)
LLAMA_8B = hf.LlamaConfig(
    **IDS,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
)
MICRO_BATCH_TOKENS = 8192
SPOKEN_WORDS = range(11, 17)


def make_tokenizer(vocabulary_size: int) -> hf.PreTrainedTokenizerFast:
    """A tokenizer in which the word "w17" is token 17."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = [*special.values(), *(f"w{index}" for index in range(3, vocabulary_size))]
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="w3"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, padding_side="left", **special)


def make_model(config: hf.PreTrainedConfig, hardware: Hardware) -> hf.PreTrainedModel:
    """A plain transformers model on the device, with the same random weights at every call."""
    torch.manual_seed(0)
    attention = "eager" if config.model_type == "gemma2" else "sdpa"  # only eager applies its soft cap
    with hardware.device:
        return hf.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=attention).eval()


def make_speaker(config: hf.PreTrainedConfig, hardware: Hardware) -> hf.PreTrainedModel:
    """A random model that has been taught to answer with six words, and to stop after about 24.

    Left alone it would spread itself over the whole vocabulary and never stop, which no round could learn from.
    """
    model = make_model(config, hardware).requires_grad_(False)
    # A wide and deep random model's hidden states have nothing in common, from which to predict the same words.
    model.get_input_embeddings().weight += config.initializer_range * torch.randn(config.hidden_size).to(model.device)
    output_layer = model.get_output_embeddings().requires_grad_(True)
    wanted = torch.zeros(config.vocab_size, device=hardware.device)
    wanted[SPOKEN_WORDS] = 23 / 24 / len(SPOKEN_WORDS)
    wanted[config.eos_token_id] = 1 / 24
    steps = 100
    optimiser = torch.optim.Adam(output_layer.parameters(), lr=4 / config.hidden_size)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
    for _ in range(steps):
        prompts = torch.randint(3, 500, (8, int(torch.randint(16, 128, ()))), device=hardware.device)
        answers = torch.randint(SPOKEN_WORDS.start, SPOKEN_WORDS.stop, (8, 48), device=hardware.device)
        with hardware.autocast():
            logits = model(torch.cat([prompts, answers], 1), logits_to_keep=49, use_cache=False).logits
        loss = -(logits.float().log_softmax(-1) @ wanted).mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    spoken = float(logits.detach().float().softmax(-1)[..., wanted > 0].sum(-1).mean())
    assert spoken > 0.95, f"The model gives its words a chance of only {spoken:.0%}."
    return model


def make_policy(config: hf.PreTrainedConfig, hardware: Hardware, new_tokens: int, *, trainable: bool = True) -> Policy:
    model = make_model(config, hardware)
    sampling = Sampling(max_new_tokens=new_tokens)
    return Policy(model, make_tokenizer(config.vocab_size), sampling, hardware, trainable=trainable)


def random_texts(count: int, shortest: int, longest: int) -> list[str]:
    """Seeded texts of `shortest` to `longest` tokens."""
    random = np.random.default_rng(0)
    texts = []
    for length in random.integers(shortest, longest + 1, count):
        texts.append(" ".join(f"w{index}" for index in random.integers(3, 500, length)))
    return texts


def padded_log_probs(model: hf.PreTrainedModel, exchanges: Sequence[Exchange]) -> Tensor:
    """The response tokens' log-probabilities, the usual way: prompts padded on the left, responses on the right."""
    prompt_width = max(len(exchange.prompt) for exchange in exchanges)
    response_width = max(len(exchange.response) for exchange in exchanges)
    rows = []
    for exchange in exchanges:
        left = [-1] * (prompt_width - len(exchange.prompt))
        right = [-1] * (response_width - len(exchange.response))
        rows.append([*left, *exchange.prompt, *exchange.response, *right])
    tokens = torch.tensor(rows, device=model.device)
    mask = tokens >= 0
    tokens = tokens.clamp(min=0)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(
        tokens, attention_mask=mask, position_ids=positions, logits_to_keep=response_width + 1, use_cache=False
    )
    log_probs = output.logits[:, :-1].float().log_softmax(-1).gather(2, tokens[:, prompt_width:, None])
    return log_probs[:, :, 0][mask[:, prompt_width:]]
