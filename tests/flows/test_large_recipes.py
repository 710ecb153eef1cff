"""The recipes for real sizes, planned from their models' configurations alone."""

import pytest
import torch
import transformers as hf

from rlhf_core.models.storage import finding
from tests import tiny

LLAMA = {"vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 131_072, "dtype": "bfloat16"}
QWEN = {"vocab_size": 151_936, "num_hidden_layers": 28, "tie_word_embeddings": True, "dtype": "bfloat16"}


def llama(width, inner, layers, heads, **options):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return hf.LlamaConfig(**sizes, num_attention_heads=heads, **LLAMA, **options)


# By a part of the model's name.
CONFIGS = {
    "-1B": llama(2048, 8192, 16, 32, tie_word_embeddings=True),
    "-8B": llama(4096, 14_336, 32, 32),
    "-70B": llama(8192, 28_672, 80, 64),
    "-1.5B": hf.Qwen2Config(
        hidden_size=1536, intermediate_size=8960, num_attention_heads=12, num_key_value_heads=2, **QWEN
    ),
    "-1.7B": hf.Qwen3Config(
        hidden_size=2048, intermediate_size=6144, num_attention_heads=16, num_key_value_heads=8, **QWEN
    ),
}


@pytest.fixture
def plan(rlhf, tmp_path, monkeypatch):
    def download(name, commit, files):
        next(config for size, config in CONFIGS.items() if size in name).save_pretrained(tmp_path / name)
        return tmp_path / name

    monkeypatch.setattr(finding, "_download", download)
    votes = tiny.write_pairs(tmp_path / "votes.jsonl", 300)
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join(f"{prompt} " * 80 for prompt in tiny.prompts(100)))  # about 400 tokens
    data = [
        f"--set=preferences.sources=[{votes}]",
        f"--set=prompts.source={prompts}",
        "--set=reward.gate=null",
    ]
    # Two rounds, since a second holds one more policy.
    return lambda *arguments: rlhf("plan", *arguments, *data, "--set=rounds=2", "--json").json


@pytest.mark.parametrize("arguments", ["1b", "8b-lora", "8b-full", "70b-lora", "ultrafeedback --machine 1x40"])
def test_each_recipe_fits_its_machine(plan, arguments):
    result = plan(*arguments.split())
    assert result["fits"], result["verdict"]
    assert "as described" in result["device"] and 600 < result["seconds"]["optimize"] < 48 * 3600


def test_a_recipe_that_does_not_fit_is_given_a_change_that_does_and_no_part_of_it_is_spare(plan):
    machine = ("8b-full", "--machine", "1x48", "--set", "hardware.host_memory=200")
    changes = [f"--set={change}" for change in plan(*machine)["changes"]]
    assert "--set=optimize.lora={}" in changes
    assert plan(*machine, *changes)["fits"]
    assert not any(plan(*machine, *(set(changes) - {left_out}))["fits"] for left_out in changes)
    assert "No setting saves enough" in plan("70b-lora", "--machine", "1x24")["verdict"]


def test_disk_follows_from_the_parameters(plan):
    """Llama 3.1 8B has 8.03 billion, and 41.9 million in adapters of rank 16. There are four checkpoints."""
    assert plan("8b-full")["disk"]["optimize"]["stored"] == pytest.approx(4 * 2 * 8.03e9, rel=0.01)
    assert plan("8b-lora")["disk"]["optimize"]["stored"] < 4 * 2 * 41.9e6 + 0.5e9


def test_more_gpus_do_not_shrink_the_promotion_test_unless_they_shard(plan):
    one, eight = (plan("8b-lora", "--machine", machine)["memory"]["test"] for machine in ("1x80", "8x80"))
    assert eight["sampling"] == one["sampling"]


def test_a_size_is_lowered_no_further_than_it_must_be(plan):
    machine = ("8b-lora", "--machine", "1x80", "--set=hardware.sampling_rows=512", "--set=hardware.offload=true")
    machine += ("--set=optimize.max_new_tokens=2048",)
    (change,) = plan(*machine)["changes"]
    rows = int(change.removeprefix("hardware.sampling_rows="))
    assert plan(*machine, f"--set={change}")["fits"]
    assert not plan(*machine, f"--set=hardware.sampling_rows={2 * rows}")["fits"]


def test_a_described_machine_is_not_taken_for_this_ones_gpu(plan, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "as described" in plan("8b-lora", "--machine", "1x80")["device"]


def test_an_8b_model_is_fitted_to_one_card_of_24_gb_by_several_changes_together(plan):
    machine = ("8b-lora", "--machine", "1x24")
    changes = plan(*machine)["changes"]
    assert "optimize.lora.quantize=nf4" in changes
    fitted = plan(*machine, *(f"--set={change}" for change in changes))
    assert fitted["fits"]
    assert "hardware.offload=true" in fitted["savings"]


def test_savings_are_taken_only_where_needed_and_never_against_the_recipe(plan):
    assert plan("8b-lora")["savings"] == []
    crowded = ("8b-lora", "--set=optimize.max_new_tokens=4096")
    assert "hardware.sampling_rows=" in plan(*crowded)["verdict"]
    assert plan(*crowded)["fits"]
    insisting = plan(*crowded, "--set=hardware.sampling_rows=128", "--set=hardware.offload=false")
    assert (insisting["fits"], insisting["savings"]) == (False, [])


def test_a_described_machine_is_slower_with_a_larger_model_and_with_smaller_cards(plan):
    small, large = (plan(recipe, "--machine", "1x80")["seconds"]["optimize"] for recipe in ("1b", "8b-lora"))
    on_a_small_card = plan("1b", "--machine", "1x70")
    assert 2 * small < min(large, on_a_small_card["seconds"]["optimize"])
    assert "rough" in on_a_small_card["notes"][-1]
