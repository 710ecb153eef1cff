"""`plan`, running out of memory, and LoRA over two rounds."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from rlhf_core.judges.llm.questions import comparing_question
from rlhf_core.judges.llm_settings import LLMJudge
from rlhf_core.models.trunk import Trunk
from tests import tiny
from tests.flows.test_rules import direct


def test_plan_sizes_a_model_from_its_configuration_alone(rlhf, tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40, "num_attention_heads": 40}
    hf.LlamaConfig(**sizes).save_pretrained(tmp_path / "13b")
    judge = {"kind": "llm", "model": "judge", "base_url": "http://127.0.0.1:9/v1"}
    sections = {"policy": {"model": "13b"}, "collect": {"prompts": 100, "judge": judge}}
    sections["optimize"] = {"max_new_tokens": 6, "critic": {"kind": "separate"}}
    recipe = tiny.write_project(tmp_path, name="planned", hardware={"precision": "bf16", "memory": 80}, **sections)
    plan = rlhf("plan", recipe, "--json").json
    four = sum(plan["memory"]["optimize"][role] for role in ("policy", "critic", "reference", "reward"))
    assert four == pytest.approx(468e9, rel=0.01)
    assert (plan["fits"], plan["judge_calls"]["collect"]["count"]) == (False, 100 * 12)
    calls = plan["judge_calls"]["collect"]
    question = comparing_question(LLMJudge(**judge), tiny.prompts(1)[0], *["word " * 6] * 2)
    assert 1 < calls["tokens_read"] / (1200 * len(question) / 4) < 1.5
    assert calls["tokens_written"] is None  # a hosted model is sent no cap unless the recipe sets one
    capped = rlhf("plan", recipe, "--set=collect.judge.max_tokens=50", "--json").json
    assert capped["judge_calls"]["collect"]["tokens_written"] == 1200 * 50
    assert "optimize.lora" in plan["verdict"] and plan["prompts"]["test"] == 150
    advised = [f"--set={key}" for key in ("optimize.lora={}", "reward.lora={}", "optimize.critic.kind=shared")]
    assert rlhf("plan", recipe, *advised, "--machine", "1x100", "--json").json["fits"]
    assert "too few prompt families" in rlhf("plan", recipe, "--set", "split.test=0.01").out
    assert plan["seconds"] == {}  # what does not fit is not timed
    assert "planned" not in rlhf.registry.names()


def test_a_round_that_cannot_fit_is_refused_and_one_that_runs_out_tries_smaller_passes(rlhf, tmp_path, monkeypatch):
    recipe, whole = direct(tmp_path, "tight", hardware={"micro_batch_tokens": 64, "sampling_rows": 8}), Trunk.hidden

    def cramped(self, sequences, *others, **options):
        if torch.is_grad_enabled() and sum(map(len, sequences)) > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return whole(self, sequences, *others, **options)

    plan = rlhf("plan", recipe, "--set", "hardware.device=cpu", "--json").json
    assert plan["device"].startswith("cpu") and plan["seconds"]["optimize"] > 0
    assert "torch sees 0 cuda" in rlhf("run", recipe, "--set", "hardware.device=cuda", code=2).err
    assert "will not fit" in rlhf("run", recipe, "--set", "hardware.memory=0.1", code=2).err
    with monkeypatch.context() as patch:
        patch.setattr("rlhf_core.planning.room.shutil", SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=1)))
        assert "GB of disk" in rlhf("run", recipe, code=2).err
    monkeypatch.setattr(Trunk, "hidden", cramped)
    result = rlhf("run", recipe, "--json")
    assert result.json["rounds"][0]["finished"] and "Out of memory. Trying passes of 16 tokens" in result.err


@pytest.mark.long
def test_with_lora_kl_is_still_from_the_original_in_a_later_round(rlhf, tmp_path):
    optimize = {"steps": 4, "max_new_tokens": 6, "learning_rate": 0.02, "lora": {"rank": 4}, "algorithm": "rloo"}
    recipe = direct(tmp_path, "adapted", optimize=optimize)
    rlhf("promote", rlhf("run", recipe, "--json").json["rounds"][0]["policy"])
    second = rlhf("run", recipe, "--more", 1, "--set", "seed=1", "--json").json["rounds"][1]
    run = rlhf.registry.get(second["policy"]).origin.run_id
    to_start, to_original = (rlhf.mlflow.get_metric_history(run, key)[0] for key in ("policy/kl_to_start", "policy/kl"))
    assert abs(to_start.value) < 1e-4 and to_original.value > 0.1
