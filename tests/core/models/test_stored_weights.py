"""The types in which weights are loaded and stored, and adapters that are stored without their base."""

import shutil

import pytest
import torch
import transformers as hf
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
from safetensors.torch import load_file

from rlhf_core.generation.policy import Policy
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import Lora, Sampling
from rlhf_core.models.storage import saving
from rlhf_core.models.storage.adapter_folders import as_plain_model, base_of
from rlhf_core.models.storage.adapter_stacking import can_stack, stack_adapters
from rlhf_core.models.storage.finding import find_model
from rlhf_core.models.storage.saving import round_without_bias
from rlhf_core.reward.model import RewardModel, Scoring
from tests import tiny

SAMPLING = Sampling(max_new_tokens=4)
EPISODES = [Exchange((3, 4, 5), (6, 7, 8)), Exchange((9, 4), (5, 3))]


def in_bf16(architecture, folder):
    return find_model(str(tiny.save(folder, tiny.model(architecture).bfloat16())))


def disturb(model):
    """Stands in for training."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)


def test_a_large_model_is_stored_in_files_that_each_fit_one_request(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", "20KB")
    policy = tiny.policy("llama")
    policy.save(tmp_path)
    sizes = [path.stat().st_size for path in tmp_path.glob("*.safetensors")]
    assert max(sizes) < 22_000 < sum(sizes) / 2
    loaded = Policy.load(find_model(str(tmp_path)), SAMPLING, tiny.cpu())
    assert torch.equal(loaded.decoder.log_probs(EPISODES), policy.decoder.log_probs(EPISODES))
    assert MLFLOW_HTTP_REQUEST_TIMEOUT.get() > 16e9 / 20e6  # a checkpoint of 16 GB, passed on at 20 MB/s


def test_changes_too_small_for_bf16_survive_rounding_on_average():
    weights = torch.randn(1500, 1000).bfloat16().float()
    change = weights.abs() / 2000
    assert torch.equal((weights + change).bfloat16().float(), weights)  # plain rounding loses all of it
    rounded = round_without_bias(weights + change, torch.bfloat16, "name").float()
    assert float((rounded - weights).mean()) == pytest.approx(float(change.mean()), rel=0.02)
    assert ((rounded - weights).abs() <= weights.abs() / 2**7).all()
    assert torch.equal(round_without_bias(weights, torch.bfloat16, "name").float(), weights)


@pytest.mark.parametrize("architecture", ["wide-gpt2", "llama", "gemma2", "qwen3_moe"])
def test_a_frozen_bf16_model_gives_the_numbers_of_the_trainable_one(tmp_path, architecture):
    source = in_bf16(architecture, tmp_path)
    hardware = tiny.cpu(precision="bf16")
    frozen, trained = (Policy.load(source, SAMPLING, hardware, trainable=flag) for flag in (False, True))
    assert {weight.dtype for weight in trained.model.parameters()} == {torch.float32}
    torch.testing.assert_close(frozen.decoder.log_probs(EPISODES), trained.decoder.log_probs(EPISODES), atol=0, rtol=0)
    if architecture == "wide-gpt2":
        assert {weight.dtype for weight in frozen.model.parameters() if weight.ndim > 1} == {torch.bfloat16}


@pytest.mark.parametrize(("setting", "dtype"), [("base", torch.bfloat16), ("fp32", torch.float32)])
def test_a_trained_model_is_stored_in_its_bases_type_with_tied_weights_once(tmp_path, setting, dtype):
    source = in_bf16("gpt2", tmp_path / "base")
    policy = Policy.load(source, SAMPLING, tiny.cpu(), trainable=True)
    disturb(policy.model)
    for _ in range(2):  # saving must not change what the next one does
        policy.save(tmp_path / "saved", setting)
    stored = load_file(tmp_path / "saved/model.safetensors")
    assert stored.keys() == load_file(source.folder / "model.safetensors").keys()
    assert {tensor.dtype for tensor in stored.values()} == {dtype}
    plain = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert plain.dtype == dtype
    torch.testing.assert_close(plain.float().state_dict(), policy.model.state_dict(), rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("architecture", "first", "second"),
    [
        ("gpt2", Lora(rank=2), Lora(rank=3, alpha=1)),
        ("llama", Lora(rank=2, targets=("q_proj",)), Lora(rank=4, targets=("v_proj", "up_proj"))),
        ("qwen3_moe", Lora(rank=2, experts=True), Lora(rank=3, experts=True)),
    ],
)
def test_two_rounds_of_adapters_stack_into_one_on_the_first_base(tmp_path, architecture, first, second):
    base = source = find_model(str(tiny.save(tmp_path / "base", tiny.model(architecture))))
    for name, lora in {"lower": first, "upper": second}.items():
        policy = Policy.load(source, SAMPLING, tiny.cpu())
        policy.adapt(lora, seed=0)
        before = policy.decoder.log_probs(EPISODES)
        disturb(policy.model)
        expected = policy.decoder.log_probs(EPISODES)
        assert (expected - before).abs().max() > 0.002
        policy.save(tmp_path / name, merge=False)
        assert base_of(tmp_path / name) == source.identity
        source = find_model(str(as_plain_model(tmp_path / name, source, tmp_path / f"{name}-scratch")))

    assert can_stack(tmp_path / "lower", tmp_path / "upper")
    stacked = shutil.copytree(tmp_path / "upper", tmp_path / "stacked")
    stack_adapters(tmp_path / "lower", tmp_path / "upper", stacked)
    assert base_of(stacked) == base.identity
    merged = Policy.load(find_model(str(as_plain_model(stacked, base, tmp_path))), SAMPLING, tiny.cpu())
    torch.testing.assert_close(merged.decoder.log_probs(EPISODES), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("architecture", "kind"), [("llama", hf.AutoModelForCausalLM), ("bert", hf.AutoModel)])
def test_a_reward_models_adapter_keeps_its_head(tmp_path, architecture, kind):
    base = find_model(str(tiny.save(tmp_path / "base", tiny.model(architecture, kind))))
    model = RewardModel.from_base(base, Scoring("auto", 64), tiny.cpu(), 0, Lora(rank=2))
    disturb(model.classifier.model)
    model.save(tmp_path / "adapter", merge=False)
    assert not list(tmp_path.glob("adapter/*.safetensors"))
    merged = RewardModel.load(find_model(str(as_plain_model(tmp_path / "adapter", base, tmp_path))), tiny.cpu())
    texts = tiny.prompts(3), [" good", " bad", " so so"]
    assert merged.raw_scores(*texts) == pytest.approx(model.raw_scores(*texts), abs=1e-4)
