"""Every family in docs/models.md through fine-tuning, reward training, RL and export, against plain transformers."""

import copy
import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.generation.policy import Policy
from rlhf_core.kernels.experts import expert_layers
from rlhf_core.models.settings import Lora, Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_core.planning.sizing.shapes import shape_of
from rlhf_core.planning.timing import time_classifier, time_policy
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.algorithms.sft import FineTuning
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings, SftSettings
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import train_reward_model
from rlhf_core.runtime.reporter import SILENT
from tests import tiny
from tests.core.models.test_fast_path import EPISODES, plain_forward
from tests.core.policy import training

PATHS = {
    "llama": "fast",
    "qwen3": "fast",
    "qwen3_5": "plain",
    "qwen3_moe": "fast",
    "gemma3": "fast",
    "gemma4": "fast",
    "mistral3": "fast",
    "granite": "fast",
    "lfm2": "plain",
    "gpt_oss": "plain",
}
MULTIMODAL = ("qwen3_5", "gemma3", "gemma4", "mistral3")
WITHOUT_A_CLASSIFIER = ("gemma4", "mistral3", "granite", "lfm2")
SAMPLING = Sampling(max_new_tokens=8)
PROCESSOR = '{"size": 16}'


def saved(family, folder):
    tiny.save(
        folder, tiny.multimodal(family) if family in MULTIMODAL else tiny.model(family), tiny.tokenizer(chat=True)
    )
    if family in MULTIMODAL:
        (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return find_model(str(folder))


def reloaded(family, folder):
    kind = hf.AutoModelForImageTextToText if family in MULTIMODAL else hf.AutoModelForCausalLM
    model, info = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    return model


@torch.no_grad()
def plain_log_probs(model, exchanges):
    return torch.cat([plain_forward(model, exchange)[0] for exchange in exchanges])


def one_ppo_step(source, hardware, **options):
    settings = OptimizeSettings(steps=2, batch_size=8, learning_rate=1e-2, **options)
    policy = Policy.load(source, SAMPLING, hardware, trainable=not settings.lora)
    reference = policy.adapt(settings.lora, 0) if settings.lora else Policy.load(source, SAMPLING, hardware)
    reward = training.Scoring(lambda text: float(len(text)))
    ppo = make_objective(RolloutSource(policy, Anchors(reference, reference), reward, training.ROWS, settings, 0))
    return policy, ppo.step(1).metrics


@pytest.mark.parametrize("family", PATHS)
def test_fine_tuning_then_rl_then_export(family, tmp_path):
    base = saved(family, tmp_path / "base")
    demonstrations = [AnsweredPrompt(prompt, response="very good") for prompt in tiny.prompts(16)]
    settings = SftSettings(epochs=2, learning_rate=1e-2)
    last_step = FineTuning(base, SAMPLING, settings, demonstrations, [], 0, tmp_path)(tiny.cpu(), SILENT)
    tuned = find_model(str(Checkpoints(tmp_path).policy_folder(last_step)))

    frozen = Policy.load(tuned, SAMPLING, tiny.cpu())
    assert (frozen.decoder.path, frozen.context) == (PATHS[family], 128)
    taught = [frozen.exchange(row.prompt, row.response) for row in demonstrations]
    before, after = (reloaded(family, source.folder) for source in (base, tuned))
    assert plain_log_probs(after, taught).mean() > plain_log_probs(before, taught).mean()
    answers = tiny.replies(frozen, ["the film", "a", "the film", "so very old and red"] * 2, seed=0)
    sampled = torch.cat([answer.log_probs for answer in answers])
    expected = plain_log_probs(after, [answer.exchange for answer in answers])
    torch.testing.assert_close(sampled, expected, atol=2e-4, rtol=0)

    policy, metrics = one_ppo_step(tuned, tiny.cpu(), critic={"kind": "separate"})
    assert abs(metrics["policy/kl"]) < 1e-3
    policy.save(tmp_path / "export")
    exported = plain_log_probs(reloaded(family, tmp_path / "export"), EPISODES)
    torch.testing.assert_close(exported, policy.decoder.log_probs(EPISODES), atol=2e-4, rtol=0)
    assert not torch.allclose(exported, plain_log_probs(after, EPISODES), atol=1e-3)
    if family in MULTIMODAL:
        assert (tmp_path / "export/preprocessor_config.json").read_text() == PROCESSOR


@pytest.mark.parametrize("family", PATHS)
def test_a_reward_model_trains_and_scores_as_in_plain_transformers(family, tmp_path):
    base = saved(family, tmp_path / "base")
    model = RewardModel.from_base(base, Scoring("auto", 1024), tiny.cpu(), seed=0)
    assert (model.scoring.format, model.scoring.max_length) == ("chat", 128)
    votes = training.votes(24)
    settings = RewardTraining(learning_rate=3e-3, batch_size=4, epochs=2, harden=False)
    train_reward_model(model, votes, settings, 0, tmp_path)
    model.save(tmp_path / "reward")

    prompts = ["the film", "the film", "a book so very old"]
    responses = [" good good", " bad so", " red"]
    scores = RewardModel.load(find_model(str(tmp_path / "reward")), tiny.cpu()).raw_scores(prompts, responses)
    assert scores[0] > scores[1]
    sequences = [torch.tensor([model.encode(*pair)]) for pair in zip(prompts, responses, strict=True)]
    if family in WITHOUT_A_CLASSIFIER:
        layers = hf.AutoModel.from_pretrained(tmp_path / "reward")
        head = load_file(tmp_path / "reward/model.safetensors")["score.weight"][0]
        expected = [(layers(tokens).last_hidden_state[0, -1] @ head).item() for tokens in sequences]
    else:
        plain = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "reward")
        expected = [plain(tokens).logits.item() for tokens in sequences]
    assert scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", PATHS)
def test_lora_in_bf16_starts_at_its_reference_and_exports_what_it_trained(family, tmp_path):
    base = saved(family, tmp_path / "base")
    policy, metrics = one_ppo_step(base, tiny.cpu(precision="bf16"), lora={"rank": 2})
    assert abs(metrics["policy/kl"]) < 0.3
    policy.save(tmp_path / "export")
    before, after = (load_file(folder / "model.safetensors") for folder in (base.folder, tmp_path / "export"))
    moved = [name for name in before if (before[name] - after[name]).abs().max() > 5e-3]
    assert any("q_proj" in name for name in moved)
    assert not any("vis" in name for name in moved)


@pytest.mark.parametrize("family", [*MULTIMODAL, "lfm2"])
def test_a_model_can_be_sized_and_timed_from_its_configuration(family, tmp_path):
    folder = saved(family, tmp_path).folder
    shape = shape_of(family, folder, policy=True)
    assert (shape.context, shape.width, shape.layers) == (128, 32, 4 if family == "gemma4" else 2)
    assert time_policy(folder, shape, OptimizeSettings(batch_size=4), tiny.cpu()).train > 0
    assert time_classifier(folder, shape_of(family, folder), tiny.cpu(), trained=True).train > 0


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_compute_in_bf16_whether_frozen_or_trained(family, tmp_path, monkeypatch):
    source = saved(family, tmp_path)
    frozen, trained = (
        Policy.load(source, SAMPLING, tiny.cpu(precision="bf16"), trainable=flag) for flag in (False, True)
    )
    assert expert_layers(frozen.model)[0].down_proj.dtype == torch.bfloat16
    assert expert_layers(trained.model)[0].down_proj.dtype == torch.float32
    assert torch.equal(frozen.decoder.log_probs(EPISODES), trained.decoder.log_probs(EPISODES))

    before = copy.deepcopy(expert_layers(trained.model)[0].down_proj)
    policy, _ = one_ppo_step(source, tiny.cpu(precision="bf16"))
    assert not torch.equal(expert_layers(policy.model)[0].down_proj, before)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_reaches_the_experts_when_asked(family, tmp_path):
    base = saved(family, tmp_path / "base")
    policy, metrics = one_ppo_step(base, tiny.cpu(), lora={"rank": 2, "experts": True})
    assert abs(metrics["policy/kl"]) < 1e-3
    policy.save(tmp_path / "export")
    before, after = reloaded(family, base.folder), reloaded(family, tmp_path / "export")
    assert not torch.equal(expert_layers(before)[0].down_proj, expert_layers(after)[0].down_proj)
    torch.testing.assert_close(plain_log_probs(after, EPISODES), policy.decoder.log_probs(EPISODES), atol=2e-4, rtol=0)
    untouched = policy.decoder.without_adapters().log_probs(EPISODES)
    torch.testing.assert_close(plain_log_probs(before, EPISODES), untouched, atol=2e-4, rtol=0)


def test_what_is_slow_or_left_out_is_said(tmp_path, capsys):
    policy = Policy.load(saved("gpt_oss", tmp_path), SAMPLING, tiny.cpu())
    policy.adapt(Lora(), seed=0)
    said = capsys.readouterr().err
    assert "gpt_oss model cannot take the fast path" in said
    assert "`lora.experts: true`" in said


def test_gpt_oss_loads_from_mxfp4_and_is_exported_without_it(tmp_path):
    from safetensors.torch import save_file

    tiny.save(tmp_path / "base", tiny.model("gpt_oss", intermediate_size=32), tiny.tokenizer(chat=True))
    weights = load_file(tmp_path / "base/model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        # Each byte holds two 4-bit codes. Code 2 is 1.0, and a scale of 124 is 2 to the power of 124 - 127.
        weights[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 124, dtype=torch.uint8)
    save_file(weights, tmp_path / "base/model.safetensors")
    config = json.loads((tmp_path / "base/config.json").read_text())
    (tmp_path / "base/config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))

    assert shape_of("base", tmp_path / "base", policy=True).layers == 2
    Policy.load(find_model(str(tmp_path / "base")), SAMPLING, tiny.cpu(), trainable=True).save(tmp_path / "export")
    assert expert_layers(reloaded("gpt_oss", tmp_path / "export"))[0].down_proj.unique().tolist() == [0.125]
