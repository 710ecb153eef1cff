"""Whole rounds on a GPU, or on its stand-in."""

import gc

import pytest
import torch

from rlhf_core.distributed import cuda_graphs
from rlhf_core.models.trunk import Trunk
from rlhf_core.planning.sizing import memory
from rlhf_pipeline.tasks.wiring.stage import Stage
from tests import tiny

pytestmark = pytest.mark.gpu
JUDGE = {"kind": "function", "function": "judge.py:score"}


def bytes_on_the_device():
    torch._C._cuda_clearCublasWorkspaces()  # they belong to the library, and not to a stage
    return torch.cuda.memory_allocated()


@pytest.fixture
def held_as_stages_open(monkeypatch):
    """The bytes that each stage finds on the device. Python's own collector is off, as it may be for hours."""
    held, open_stage = {}, Stage._open
    cuda_graphs._stream_and_keeper(torch.cuda.current_device())  # a few bytes, which stay for the life of the process
    gc.collect()
    before = bytes_on_the_device()

    def measured(stage):
        held[stage.title] = bytes_on_the_device() - before
        return open_stage(stage)

    monkeypatch.setattr(Stage, "_open", measured)
    gc.disable()
    yield held
    gc.enable()


def test_a_whole_round_in_bf16_promotes_and_leaves_nothing_between_its_stages(rlhf, tmp_path, held_as_stages_open):
    recipe = tiny.write_project(tmp_path, name="on-gpu", hardware=None)
    tiny.save(tmp_path / "policy", tiny.model("llama", initializer_range=0.05))
    result = rlhf("run", recipe, "--json")
    assert "Device: cuda" in result.err
    assert "in bf16" in result.err
    assert result.json["rounds"][0]["promoted"]
    assert len(held_as_stages_open) > 4
    assert not any(held_as_stages_open.values()), held_as_stages_open


def short_round(folder, name, **hardware):
    gold = {"judge": JUDGE, "prompts": 16, "max_prompts": 16, "best_of": None, "guards": tiny.NO_GUARDS}
    sections = {"collect": None, "reward": {"judge": JUDGE}, "optimize": {"steps": 2, "max_new_tokens": 6}}
    return tiny.write_project(folder, name=name, gold=gold, hardware=hardware, **sections)


def test_a_mixtures_experts_leave_the_device_with_their_stage(rlhf, tmp_path, held_as_stages_open):
    recipe = short_round(tmp_path, "mixture")
    tiny.save(tmp_path / "policy", tiny.model("qwen3_moe", initializer_range=0.05))
    rlhf("run", recipe)
    assert len(held_as_stages_open) > 2
    assert not any(held_as_stages_open.values()), held_as_stages_open


def test_a_round_that_is_short_of_memory_takes_savings_by_itself(rlhf, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "LIBRARY_BYTES", 0)
    recipe = short_round(tmp_path, "saving")
    short = f"--set=hardware.memory={0.95 * rlhf('plan', recipe, '--json').json['peak'] / 1e9}"
    savings = rlhf("plan", recipe, short, "--json").json["savings"]
    used, passes = set(), Trunk.passes

    def watched(trunk, exchanges):
        used.update(f"hardware.{key}={value}".lower() for key, value in trunk.hardware.settings)
        return passes(trunk, exchanges)

    monkeypatch.setattr(Trunk, "passes", watched)
    assert "To fit, the run takes" in rlhf("run", recipe, short).err
    assert savings
    assert set(savings) <= used
