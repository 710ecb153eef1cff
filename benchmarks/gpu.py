"""Check the GPU path and time it: equivalence, learning, resuming and speed.

    python benchmarks/gpu.py

It needs no network, Prefect, MLflow or datasets. Every model is randomly initialised. The large one is a Llama of
1.2B parameters, and wants about 60 GB. `--small` swaps in one that any machine can run, to try the script itself.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlhf_core.data.records import Comparison, PromptRow, Response, Vote
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Request
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import find_model
from rlhf_core.models.trunk import Episode
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.critic import Critic
from rlhf_core.policy.ppo import PPO
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import train_reward_model

IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = IDS | {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SMALL | {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
ARCHITECTURES = [
    hf.GPT2Config(**SMALL, initializer_range=0.1),
    hf.LlamaConfig(**GROUPED),
    hf.Qwen2Config(**GROUPED, use_sliding_window=True, sliding_window=5, max_window_layers=1),
    hf.Qwen3Config(**GROUPED),
    hf.Gemma2Config(**GROUPED, sliding_window=5, attn_logit_softcapping=1.0, final_logit_softcapping=3.0),
]
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LARGE = hf.LlamaConfig(**IDS, **SIZES, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True)
TOKENS_IN_A_PASS = 8192


def words(size: int) -> hf.PreTrainedTokenizerFast:
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = [*special.values(), *(f"w{index}" for index in range(3, size))]
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="w3"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, padding_side="left", **special)


def build(config: hf.PreTrainedConfig, hardware: Hardware) -> hf.PreTrainedModel:
    torch.manual_seed(0)
    attention = "eager" if config.model_type == "gemma2" else "sdpa"  # only eager applies its soft cap
    with hardware.device:
        return hf.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=attention).eval()


def policy(config: hf.PreTrainedConfig, hardware: Hardware, new_tokens: int, *, trainable: bool = True) -> Policy:
    sampling = Sampling(max_new_tokens=new_tokens)
    return Policy(build(config, hardware), words(config.vocab_size), sampling, hardware, trainable=trainable)


def texts(count: int, shortest: int, longest: int) -> list[str]:
    random = np.random.default_rng(0)
    lengths = random.integers(shortest, longest + 1, count)
    return [" ".join(f"w{index}" for index in random.integers(3, 500, length)) for length in lengths]


def padded_log_probs(model: hf.PreTrainedModel, episodes: Sequence[Episode]) -> Tensor:
    """The usual way: prompts padded on the left and responses on the right, with logits for all response columns."""
    before, after = max(len(e.prompt) for e in episodes), max(len(e.response) for e in episodes)
    rows = [
        [-1] * (before - len(e.prompt)) + [*e.prompt, *e.response] + [-1] * (after - len(e.response)) for e in episodes
    ]
    tokens = torch.tensor(rows, device=model.device)
    mask, tokens = tokens >= 0, tokens.clamp(min=0)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=after + 1, use_cache=False)
    log_probs = output.logits[:, :-1].float().log_softmax(-1).gather(2, tokens[:, before:, None])
    return log_probs[:, :, 0][mask[:, before:]]


def gradient_gap(model: hf.PreTrainedModel, exact: Sequence[Tensor]) -> float:
    gaps = [(p.grad - own).norm() for p, own in zip(model.parameters(), exact, strict=True)]
    return float(torch.stack(gaps).norm() / torch.stack([own.norm() for own in exact]).norm())


def check_equivalence(config: hf.PreTrainedConfig, precision: str) -> None:
    """Against the plain forward in fp32. In bf16, our error may be twice the plain forward's own in bf16."""
    hardware = Hardware(HardwareSettings(precision=precision, decoding="fixed"))
    ours, plain = policy(config, hardware, 24), build(config, hardware)
    ours.stop_tokens = list(range(0, config.vocab_size, 12))
    ours.answer(texts(3, 1, 5), seed=1)  # so that the graph under test takes over another's memory
    answers = ours.answer(texts(8, 2, 40) * 2, seed=0)
    episodes = [answer.episode for answer in answers]
    (exact := padded_log_probs(plain, episodes)).sum().backward()
    exact, gradients = exact.detach(), [parameter.grad for parameter in plain.parameters()]
    plain.zero_grad()
    with hardware.autocast():
        rounded = padded_log_probs(plain, episodes)
    rounded.sum().backward()
    scored = ours.decoder.loss(episodes, TokenLoss(lambda at, log_probs, entropy: log_probs.sum()))
    scored.loss.backward()
    sampled = torch.cat([answer.log_probs for answer in answers])
    gaps = [float((own - exact).abs().mean()) for own in (sampled, scored.log_probs, rounded.detach())]
    own, usual = gradient_gap(ours.model, gradients), gradient_gap(plain, gradients)
    print(
        f"  {config.model_type}, {config.hidden_size} wide, {precision}: log-probabilities are off by {gaps[0]:.1e} "
        f"sampled and {gaps[1]:.1e} trained (plain: {gaps[2]:.1e}); gradients by {own:.1e} (plain: {usual:.1e})"
    )
    assert max(gaps[:2]) <= 1e-4 + 2 * gaps[2] and own <= 1e-4 + 2 * usual


class SomeWords:
    def score(self, requests: Sequence[Request]) -> list[float]:
        answers = [text.split() for request in requests for text in request.responses]
        return [sum(int(word[1:]) % 16 == 0 for word in answer) / max(1, len(answer)) for answer in answers]


def make_ppo(config: hf.PreTrainedConfig, **options: object) -> PPO:
    hardware = Hardware(HardwareSettings(micro_batch_tokens=TOKENS_IN_A_PASS, sampling_rows=512))
    settings = OptimizeSettings(max_new_tokens=4, kl={"beta": 0.002}, **options)
    own, reference = (policy(config, hardware, settings.max_new_tokens, trainable=flag) for flag in (True, False))
    rows = [PromptRow(text) for text in texts(8, 2, 6)]
    source = RolloutSource(own, Anchors(reference, reference), SomeWords(), rows, settings, seed=0)
    return PPO(source, Critic.create(own, None, shared=not settings.has_separate_critic))


def check_learning(config: hf.PreTrainedConfig) -> None:
    """PPO with a separate critic must triple a reward that is paid for one word in sixteen."""
    ppo = make_ppo(config, batch_size=512, learning_rate=0.2 / config.hidden_size)
    steps = [ppo.step(number).metrics for number in range(1, 41)]
    first, last = steps[0], steps[-1]
    print(
        f"  reward {first['proxy/reward']:.2f} to {last['proxy/reward']:.2f} in 40 steps; in the first, "
        f"KL {first['policy/kl']:.1e} and sampler gap {first['policy/sampler_gap']:.1e}"
    )
    assert last["proxy/reward"] > 3 * first["proxy/reward"]


def check_resuming(config: hf.PreTrainedConfig) -> None:
    """The state and the next rollout must be the same bit for bit. Flash attention's backward pass is not."""
    options = {"frozen_layers": config.num_hidden_layers - 1, "critic": {"kind": "shared"}, "learning_rate": 1e-4}
    unbroken, resumed = make_ppo(config, **options), make_ppo(config, **options)
    unbroken.step(1)
    with tempfile.TemporaryDirectory() as folder:
        Checkpoints(Path(folder)).save(unbroken, Progress(step=1))
        Checkpoints(Path(folder)).restore(resumed)
    torch.testing.assert_close(*(p.state() | p.policy.model.state_dict() for p in (resumed, unbroken)), atol=0, rtol=0)
    before = [parameter.detach().clone() for parameter in unbroken.optimiser.parameters]
    assert resumed.step(2).audit == unbroken.step(2).audit
    one, other, start = (
        torch.cat([p.detach().flatten() for p in own])
        for own in (unbroken.optimiser.parameters, resumed.optimiser.parameters, before)
    )
    gap = float((one - other).norm() / (one - start).norm())
    print(f"  state and rollout are identical; the next update differs by {gap:.1e} of its size")
    assert gap < 0.05


def check_reward_model(config: hf.PreTrainedConfig) -> None:
    hardware, prompts = Hardware(), texts(320, 2, 12)
    votes = [Comparison(text, (Response(" w7 w9"), Response(" w8 w9")), (Vote((0, 1)),)) for text in prompts]
    with tempfile.TemporaryDirectory() as folder:
        hf.AutoModel.from_config(config).save_pretrained(folder)
        words(config.vocab_size).save_pretrained(folder)
        model = RewardModel.from_base(find_model(folder), Scoring("plain", 64), hardware, seed=0)
        train_reward_model(model, votes[:256], RewardTraining(learning_rate=1e-3, epochs=4), 0, Path(folder))
        model.save(Path(folder))
        model = RewardModel.load(find_model(folder), hardware)
    won = np.greater(*(model.raw_scores(prompts[256:], [text] * 64) for text in votes[0].texts)).mean()
    print(f"  {config.model_type}: {won:.0%} of unseen pairs, after reloading")
    assert won > 0.95


def measure(sides: dict[str, Callable[[], object]], repeats: int = 3) -> None:
    """The sides take turns, after one turn each to warm up. The first is ours."""
    times, peaks, gpu = {name: [] for name in sides}, dict.fromkeys(sides, 0.0), torch.cuda.is_available()
    for _ in range(repeats + 1):
        for name, side in sides.items():
            held = torch.cuda.reset_peak_memory_stats() or torch.cuda.memory_allocated() if gpu else 0
            start = time.perf_counter()
            side()
            if gpu:
                torch.cuda.synchronize()
                peaks[name] = (torch.cuda.max_memory_allocated() - held) / 1e9
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}
    for name, median in medians.items():
        ratio, each = median / next(iter(medians.values())), ", ".join(f"{t:.3f}" for t in times[name][1:])
        print(f"  {name:<44}{median:.3f} s ({each}); {ratio:.2f}x; {peaks[name]:.1f} GB above what was held")


def time_both(config: hf.PreTrainedConfig) -> None:
    """16 prompts of 64 to 512 tokens, 8 answers each, of up to 128 tokens; a token ends one with chance 1/64."""
    hardware = Hardware(HardwareSettings(micro_batch_tokens=TOKENS_IN_A_PASS))
    ours, plain, prompts = policy(config, hardware, 128), build(config, hardware), texts(16, 64, 512)
    ours.stop_tokens = stops = list(range(2, config.vocab_size, 64))
    inputs = ours.encoder.tokenizer(prompts, padding=True, return_tensors="pt").to(hardware.device)
    cast = copy.deepcopy(plain).to(hardware.dtype)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 128, "num_return_sequences": 8, "eos_token_id": stops}

    def answer() -> list[Episode]:
        return [answer.episode for answer in ours.answer([text for text in prompts for _ in range(8)], seed=0)]

    def generate(*kernels: SDPBackend) -> None:
        with sdpa_kernel(list(kernels)) if kernels else nullcontext():
            cast.generate(inputs.input_ids, attention_mask=inputs.attention_mask, **options)

    no_cudnn = partial(generate, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)
    measure({"sampling": answer, "generate": generate, "generate, without cuDNN attention": no_cudnn})
    episodes, loss = answer()[::2], TokenLoss(lambda at, log_probs, entropy: log_probs.mean())

    def packed() -> None:
        for part in ours.decoder.trunk.parts([episode.inputs for episode in episodes]):
            ours.decoder.loss(episodes[part], loss).loss.backward()

    def padded(rows: int) -> None:
        for start in range(0, len(episodes), rows):
            with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
                log_probs = padded_log_probs(plain, episodes[start : start + rows])
            log_probs.mean().backward()

    measure({"gradient of 64 of them": packed} | {f"padded, {n} rows a pass": lambda n=n: padded(n) for n in (8, 16)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    if not (small or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. `--small` runs on a CPU.")
    large, started, failed = hf.LlamaConfig(**GROUPED) if small else LARGE, time.monotonic(), []
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}; torch {torch.__version__}; transformers {hf.__version__}")
    checks = [(check_equivalence, c, precision) for c in [*ARCHITECTURES, large] for precision in ("fp32", "bf16")]
    checks += [(check_reward_model, config) for config in (ARCHITECTURES[1], hf.BertConfig(**SMALL))]
    checks += [(check_learning, large), (check_resuming, large), (time_both, large)]
    for index, (check, *arguments) in enumerate(checks):
        if not index or check is not checks[index - 1][0]:
            print(f"{check.__name__}, at {time.monotonic() - started:.0f} s", flush=True)
        try:
            check(*arguments)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            failed.append(check.__name__)
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'All passed'}, in {time.monotonic() - started:.0f} s.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
