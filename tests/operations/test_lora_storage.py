"""Rounds with LoRA and QLoRA store adapters, and `gc` drops the weights of candidates that were never promoted.

The tests share one recipe, and each goes on from the state in which the last left it.
"""

from pathlib import Path

import mlflow
import pytest
import torch
import transformers as hf

from rlhf_pipeline.artifacts.store.connection import connect
from rlhf_pipeline.artifacts.store.workspace import Workspace
from tests import tiny

TOKENS = torch.tensor([[3, 4, 5]])


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    lora = {"rank": 2, "quantize": "nf4"}
    sections = {
        "collect": {"prompts": 64, "judge": {"kind": "function", "function": "judge.py:score"}},
        "reward": {"learning_rate": 0.01, "lora": lora, "gate": {"enabled": False}, "harden": False},
        "optimize": {"steps": 5, "max_new_tokens": 4, "learning_rate": 0.01, "checkpoint_every": 1, "lora": lora},
        "gold": {"every": 5, "prompts": 16, "max_prompts": 16, "guards": tiny.NO_GUARDS, "best_of": None},
        "storage": {"keep_candidates": 0},
        "approval": True,  # so that the tests decide who is champion
    }
    path = tiny.write_project(tmp_path_factory.mktemp("project"), name="small", **sections)
    tiny.save(path.with_name("policy"), tiny.model(n_embd=256, initializer_range=0.05).bfloat16())
    return path


@pytest.fixture(scope="module")
def store(recipe):
    return Workspace(recipe.with_name("workspace"))


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_a_round_of_five_checkpoints_stores_little_more_than_its_base(rlhf, recipe, store):
    rlhf("run", recipe, "--workspace", store.root)
    assert len(list(store.root.rglob("adapter_model.safetensors"))) == 5 + 1  # with the reward model's
    assert len(list(store.root.rglob("model.safetensors"))) == 1  # the original, and no merged copy
    weights = sum(path.stat().st_size for path in store.root.rglob("*.safetensors"))
    assert weights < 1.5 * size_of(recipe.with_name("policy"))


def test_a_second_rounds_adapter_needs_only_the_first_base_and_loads_everywhere(rlhf, recipe, store, tmp_path):
    here = ("--workspace", store.root)
    if rlhf("status", "small", "--json", *here).json["recipes"][0]["rounds"][0]["outcome"] == "awaiting_approval":
        rlhf("reject", "small", "--by", "ann", "--reason", "By hand instead.", *here)
    rlhf("promote", "small/policy:2", "--by", "ann", "--reason", "To build on it.", *here)
    rlhf("run", recipe, "--more", 1, "--set", "approval=false", "--set", "gold.guards.max_length_ratio=0.01", *here)
    rlhf("export", "small/policy:3", tmp_path / "merged", *here)
    assert "on top of small/policy:1" in rlhf("export", "small/policy:3", tmp_path / "alone", "--adapter", *here).err
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.dtype == torch.bfloat16

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store.root / 'mlflow.db'}")
        adapted = mlflow.transformers.load_model("models:/small.policy/3").model.float()
        answers = mlflow.pyfunc.load_model("models:/small.policy/3").predict(["the old"])
        scores = mlflow.pyfunc.load_model("models:/small.reward/1").predict([{"prompt": "the", "response": " good"}])
    assert len(answers) == len(scores) == 1
    base = hf.AutoModelForCausalLM.from_pretrained(recipe.with_name("policy"), dtype=torch.float32)
    expected = merged.float()(TOKENS).logits
    assert (adapted(TOKENS).logits - expected).norm() < 0.1 * (base(TOKENS).logits - expected).norm()


def test_gc_drops_the_weights_of_a_candidate_that_lost_and_keeps_its_records(rlhf, recipe, store, tmp_path):
    here = ("--workspace", store.root)
    client = connect(store)
    client.copy_model_version("models:/small.policy/3", "their-own")
    assert not [item for item in rlhf("gc", "small", "--json", *here).json["items"] if "weights" in item["what"]]
    client.delete_registered_model("their-own")
    items = [item["what"] for item in rlhf("gc", "small", "--yes", "--json", *here).json["items"]]
    assert [what for what in items if "weights" in what] == ["The weights of small/policy:3, which was never promoted"]
    assert "removed its weights" in rlhf("export", "small/policy:3", tmp_path / "gone", *here, code=2).err
    assert "small/policy:2" in rlhf("lineage", "small/policy:3", *here).out
    rlhf("export", "small/policy@champion", tmp_path / "champion", *here)
    assert not rlhf("gc", "small", "--json", *here).json["items"]
