"""LoRA and gradient checkpointing."""

import pytest
import torch
import transformers as hf

from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy
from rlhf_core.kernels import buffers
from rlhf_core.models.quantising import QuantisedLinear
from rlhf_core.models.settings import Lora, Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.loop import train
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import train_reward_model
from tests import tiny
from tests.core.policy.test_loop import Recording
from tests.core.policy.training import make_ppo
from tests.core.reward.test_reward_model import ANSWERS, PROMPTS, ranked

LORA = {"lora": {"rank": 4}, "learning_rate": 0.01}


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bloom"])
def test_lora_learns_its_reference_stays_the_original_and_the_merged_model_is_the_same(tmp_path, architecture):
    ppo = make_ppo(architecture, batch_size=8 if architecture == "bloom" else 32, critic={"kind": "separate"}, **LORA)
    first, *_, last = (ppo.step(number).metrics for number in range(1, 5))
    assert abs(first["policy/kl"]) < 1e-4 and first["policy/sampler_gap"] < 1e-4 and last["policy/kl"] > 0.1
    trained = {name for name, weight in ppo.critic.trunk.layers.named_parameters() if weight.requires_grad}
    assert trained and all("lora_" in name for name in trained)

    exchanges, original = ppo.source.roll(9).exchanges, tiny.policy(architecture)
    reference = ppo.source.anchors.original
    torch.testing.assert_close(reference.decoder.log_probs(exchanges), original.decoder.log_probs(exchanges))
    assert [a.text for a in tiny.replies(reference, PROMPTS, 0)] == [a.text for a in tiny.replies(original, PROMPTS, 0)]
    ppo.policy.save(tmp_path)
    merged = Policy(hf.AutoModelForCausalLM.from_pretrained(tmp_path), tiny.tokenizer(), original.sampling, tiny.cpu())
    expected = ppo.policy.decoder.log_probs(exchanges)
    torch.testing.assert_close(merged.decoder.log_probs(exchanges), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resumed_lora_run_equals_an_unbroken_one(tmp_path, precision):
    def run(folder, reporter):
        hardware = tiny.cpu(precision=precision)
        ppo = make_ppo("wide-gpt2", hardware=hardware, steps=3, checkpoint_every=1, batch_size=4, **LORA)
        assert ppo.policy.model.transformer.h[0].mlp.c_fc.base_layer.weight.dtype == hardware.dtype
        train(ppo, ppo.settings, None, Checkpoints(tmp_path / folder), reporter)
        return (Checkpoints(tmp_path / folder).policy_folder(3) / "adapter/adapter_model.safetensors").read_bytes()

    with pytest.raises(KeyboardInterrupt):
        run("broken", Recording(3))
    assert run("broken", Recording()) == run("whole", Recording())


@pytest.mark.parametrize(("architecture", "kind"), [("llama", hf.AutoModelForCausalLM), ("bert", hf.AutoModel)])
def test_a_lora_reward_model_learns_and_reloads_merged(tmp_path, architecture, kind):
    base = find_model(str(tiny.save(tmp_path / "base", tiny.model(architecture, kind))))
    model = RewardModel.from_base(base, Scoring("auto", 64), tiny.cpu(gradient_checkpointing=True), 0, Lora(rank=4))
    votes = [ranked(prompt, " good", " bad") for prompt in tiny.prompts(64)]
    train_reward_model(model, votes, RewardTraining(learning_rate=3e-3, epochs=4), 0, tmp_path)
    good, bad = model.raw_scores(["the song is"] * 2, [" good", " bad"])
    assert good > bad + 1
    model.save(tmp_path / "merged")
    reloaded = RewardModel.load(find_model(str(tmp_path / "merged")), tiny.cpu())
    assert reloaded.raw_scores(PROMPTS, ANSWERS) == pytest.approx(model.raw_scores(PROMPTS, ANSWERS), abs=1e-4)


def test_an_unknown_target_lists_the_layers():
    with pytest.raises(InputError, match="c_attn, c_fc, c_proj"):
        make_ppo(lora={"targets": ["q_proj"]})


@pytest.mark.parametrize("options", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_gradient_checkpointing_keeps_less_and_changes_nothing(architecture, options):
    def step(checkpointing):
        ppo, kept = make_ppo(architecture, hardware=tiny.cpu(gradient_checkpointing=checkpointing), **options), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            ppo.step(1)
        return ppo.policy.model.state_dict() | ppo.state(), sum(kept)

    (expected, whole), (actual, less) = step(False), step(True)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert less < 0.7 * whole


def test_an_offloaded_model_is_fetched_for_each_use_and_a_trained_one_stays(monkeypatch):
    """The moves are real, but on a CPU they go nowhere."""
    ppo, moves = make_ppo(hardware=tiny.cpu(offload=True)), []
    monkeypatch.setattr(torch.nn.Module, "to", lambda model, place: moves.append((model, place)))
    metrics, reference = ppo.step(1).metrics, ppo.source.anchors.original.model
    assert moves == [(reference, ppo.policy.hardware.device), (reference, "cpu")]
    assert abs(metrics["policy/kl"]) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("gpt2", {}), ("llama", {}), ("gemma2", {"critic": {"kind": "shared", "warmup_steps": 1}})],
)
def test_reusing_memory_changes_no_gradient(monkeypatch, architecture, options):
    """With tied and untied embeddings, and several passes in an update."""
    moments = []
    for large in (2**23, 1):
        monkeypatch.setattr(buffers, "LARGE", large)
        ppo = make_ppo(architecture, hardware=tiny.cpu(micro_batch_tokens=60), learning_rate=1e-6, **options)
        assert ppo.policy.model.get_input_embeddings().sparse == (large == 1)
        for number in (1, 2):
            ppo.step(number)
        moments.append({key: tensor for key, tensor in ppo.state().items() if key.endswith("exp_avg")})
    assert moments[0]
    torch.testing.assert_close(*moments, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("architecture", "precision"), [("gpt2", "fp32"), ("llama", "bf16")])
def test_qlora_computes_with_the_rounded_weights_and_trains_its_adapters(tmp_path, architecture, precision):
    source = find_model(str(tiny.save(tmp_path / "base", tiny.model(architecture))))
    hardware = tiny.cpu(precision=precision)
    quantised, plain = (Policy.load(source, Sampling(max_new_tokens=4), hardware, defer=flag) for flag in (True, False))
    quantised.adapt(Lora(rank=4, quantize="nf4"), seed=0)
    plain.adapt(Lora(rank=4), seed=0)
    layers = {name: layer for name, layer in quantised.model.named_modules() if isinstance(layer, QuantisedLinear)}
    assert len(layers) == (4 if architecture == "gpt2" else 7) * plain.model.config.num_hidden_layers
    for name, layer in layers.items():
        weight = plain.model.get_submodule(name).weight
        rounded = layer.matrix().T if architecture == "gpt2" else layer.matrix()
        assert 0.01 < (rounded - weight).norm() / weight.norm() < 0.15
        assert layer.codes.nbytes == weight.numel() / 2
        weight.data = rounded.to(weight.dtype).contiguous()

    gradients = []
    for policy in (quantised, plain):
        exchanges = [policy.exchange(prompt, " very good") for prompt in PROMPTS]
        policy.decoder.loss_of_responses(exchanges, torch.sum).backward()
        gradients.append(
            torch.cat([weight.grad.flatten() for weight in policy.model.parameters() if weight.requires_grad])
        )
    assert (gradients[0] - gradients[1]).norm() < (1e-4 if precision == "fp32" else 0.05) * gradients[1].norm()
