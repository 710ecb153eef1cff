"""Checks that the fast path equals the plain forward, that training learns, and that it resumes."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from rlhf_core.data.records import Comparison, PromptRow, Response, Vote
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.episodes.play import play
from rlhf_core.judges.base import Request
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.objective import Objective
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import train_reward_model

from .models import MICRO_BATCH_TOKENS, make_model, make_policy, make_tokenizer, padded_log_probs, random_texts


def gradient_error(model: hf.PreTrainedModel, exact: Sequence[Tensor]) -> float:
    """The distance of the model's gradients from the exact ones, relative to the size of those."""
    gaps = [(parameter.grad - gradient).norm() for parameter, gradient in zip(model.parameters(), exact, strict=True)]
    sizes = [gradient.norm() for gradient in exact]
    return float(torch.stack(gaps).norm() / torch.stack(sizes).norm())


def mean_error(log_probs: Tensor, exact: Tensor) -> float:
    return float((log_probs.detach() - exact.detach()).abs().mean())


def check_equivalence(config: hf.PreTrainedConfig, precision: str) -> None:
    """Compare log-probabilities and gradients with the plain forward's in fp32.

    In bf16, our error may be twice the error that the plain forward has in bf16.
    """
    hardware = Hardware(HardwareSettings(precision=precision, decoding="fixed"))
    policy = make_policy(config, hardware, new_tokens=24)
    plain = make_model(config, hardware)
    policy.stop_tokens = list(range(0, config.vocab_size, 12))
    [
        one.reply for one in play(policy, random_texts(3, 1, 5), seed=1)
    ]  # so that the graph under test takes over another's memory
    answers = [one.reply for one in play(policy, random_texts(8, 2, 40) * 2, seed=0)]
    exchanges = [answer.exchange for answer in answers]

    exact = padded_log_probs(plain, exchanges)
    exact.sum().backward()
    exact_gradients = [parameter.grad for parameter in plain.parameters()]
    plain.zero_grad()
    with hardware.autocast():
        rounded = padded_log_probs(plain, exchanges)
    rounded.sum().backward()
    scored = policy.decoder.loss(exchanges, TokenLoss(lambda chunk, log_probs, entropies: log_probs.sum()))
    scored.loss.backward()

    sampled_error = mean_error(torch.cat([answer.log_probs for answer in answers]), exact)
    trained_error = mean_error(scored.log_probs, exact)
    plain_error = mean_error(rounded, exact)
    our_gradient_error = gradient_error(policy.model, exact_gradients)
    plain_gradient_error = gradient_error(plain, exact_gradients)
    print(
        f"  {config.model_type}, {config.hidden_size} wide, {precision}: log-probabilities are off by "
        f"{sampled_error:.1e} sampled and {trained_error:.1e} trained (plain: {plain_error:.1e}); "
        f"gradients by {our_gradient_error:.1e} (plain: {plain_gradient_error:.1e})"
    )
    assert max(sampled_error, trained_error) <= 1e-4 + 2 * plain_error
    assert our_gradient_error <= 1e-4 + 2 * plain_gradient_error


class OneWordInSixteen:
    """A reward: the share of an answer's tokens whose number is a multiple of 16."""

    def score(self, requests: Sequence[Request]) -> list[float]:
        return [self._share(text.split()) for request in requests for text in request.responses]

    def _share(self, words: Sequence[str]) -> float:
        return sum(int(word[1:]) % 16 == 0 for word in words) / max(1, len(words))


def make_ppo(config: hf.PreTrainedConfig, **options: object) -> Objective:
    hardware = Hardware(HardwareSettings(micro_batch_tokens=MICRO_BATCH_TOKENS, sampling_rows=512))
    settings = OptimizeSettings(algorithm="ppo", max_new_tokens=4, kl={"beta": 0.002}, **options)
    policy = make_policy(config, hardware, settings.max_new_tokens, trainable=True)
    reference = make_policy(config, hardware, settings.max_new_tokens, trainable=False)
    rows = [PromptRow(text) for text in random_texts(8, 2, 6)]
    source = RolloutSource(policy, Anchors(reference, reference), OneWordInSixteen(), rows, settings, seed=0)
    return make_objective(source)


def check_learning(config: hf.PreTrainedConfig) -> None:
    """PPO with a separate critic must triple a reward that is paid for one word in sixteen."""
    with_a_critic = {"critic": {"kind": "separate"}, "epochs": 2, "group_size": 1, "gae_lambda": 0.95}
    ppo = make_ppo(config, batch_size=512, learning_rate=0.2 / config.hidden_size, **with_a_critic)
    first, *_, last = [ppo.step(number).metrics for number in range(1, 41)]
    print(
        f"  reward {first['proxy/reward']:.2f} to {last['proxy/reward']:.2f} in 40 steps; in the first, "
        f"KL {first['policy/kl']:.1e} and sampler gap {first['policy/sampler_gap']:.1e}"
    )
    assert last["proxy/reward"] > 3 * first["proxy/reward"]


def whole_state(ppo: Objective) -> dict[str, Tensor]:
    return ppo.state() | ppo.policy.model.state_dict()


def trained_weights(ppo: Objective) -> Tensor:
    """A copy of the policy's trained weights, as one vector."""
    return torch.cat([parameter.detach().flatten() for parameter in ppo.optimiser.parameters])


def check_resuming(config: hf.PreTrainedConfig) -> None:
    """A resumed run's state and next rollout must equal an unbroken run's bit for bit.

    The next update need only be close, since flash attention's backward pass is not deterministic.
    """
    options = {"frozen_layers": config.num_hidden_layers - 1, "critic": {"kind": "shared"}, "learning_rate": 1e-4}
    unbroken = make_ppo(config, **options)
    resumed = make_ppo(config, **options)
    unbroken.step(1)
    with tempfile.TemporaryDirectory() as folder:
        Checkpoints(Path(folder)).save(unbroken, Progress(step=1))
        Checkpoints(Path(folder)).restore(resumed)
    torch.testing.assert_close(whole_state(resumed), whole_state(unbroken), atol=0, rtol=0)

    before = trained_weights(unbroken)
    assert resumed.step(2).audit == unbroken.step(2).audit
    after = trained_weights(unbroken)
    gap = float((after - trained_weights(resumed)).norm() / (after - before).norm())
    print(f"  state and rollout are identical; the next update differs by {gap:.1e} of its size")
    assert gap < 0.05


def check_reward_model(config: hf.PreTrainedConfig) -> None:
    """A reward model that is trained, saved and loaded again must prefer the chosen answer on unseen prompts."""
    hardware = Hardware()
    prompts = random_texts(320, 2, 12)
    unseen = prompts[256:]
    chosen = " w7 w9"
    rejected = " w8 w9"
    votes = [Comparison(prompt, (Response(chosen), Response(rejected)), (Vote((0, 1)),)) for prompt in prompts[:256]]
    with tempfile.TemporaryDirectory() as folder:
        hf.AutoModel.from_config(config).save_pretrained(folder)
        make_tokenizer(config.vocab_size).save_pretrained(folder)
        model = RewardModel.from_base(find_model(folder), Scoring("plain", 64), hardware, seed=0)
        train_reward_model(model, votes, RewardTraining(learning_rate=1e-3, epochs=4), 0, Path(folder))
        model.save(Path(folder))
        model = RewardModel.load(find_model(folder), hardware)
    chosen_scores = model.raw_scores(unseen, [chosen] * len(unseen))
    rejected_scores = model.raw_scores(unseen, [rejected] * len(unseen))
    accuracy = np.greater(chosen_scores, rejected_scores).mean()
    print(f"  {config.model_type}: {accuracy:.0%} of unseen pairs, after reloading")
    assert accuracy > 0.95
