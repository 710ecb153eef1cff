"""Work for several processes, which import it by name."""

import atexit
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file

from rlhf_core.data.records import PromptRow
from rlhf_core.distributed.sharding import is_slice, local, whole
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import Fitting
from tests import tiny
from tests.core.policy.training import Scoring, make_dpo, make_ppo, make_sft, votes
from tests.core.reward.test_tournament import tournament

ONCE = {"reward": Scoring(len), "epochs": 1, "max_grad_norm": 1e9}
METHODS = {
    "ppo": lambda hardware: make_ppo(hardware=hardware, kl={"target": 1}, ptx={"source": "unused"}, **ONCE),
    "shared critic": lambda hardware: make_ppo(
        "llama", hardware=hardware, critic={"kind": "shared"}, minibatches=2, **ONCE
    ),
    "one row for two": lambda hardware: make_ppo(hardware=hardware, batch_size=1, frozen_layers=1, **ONCE),
    "lora": lambda hardware: make_ppo("gemma2", hardware=hardware, lora={"rank": 3}, **ONCE),
    "grpo": lambda hardware: make_ppo("qwen2", hardware=hardware, algorithm="grpo", **ONCE),
    "rejection sampling": lambda hardware: make_ppo(hardware=hardware, algorithm="rejection-sampling", **ONCE),
    "dpo": lambda hardware: make_dpo("llama", hardware=hardware),
    "sft": lambda hardware: make_sft(hardware=hardware),
}


def corpus_for(objective):
    return objective.policy.windows([PromptRow("the old book is very red")], 3, 99)


def write_bases(folder):
    for architecture in ("llama", "bert"):
        tiny.save(folder / architecture, tiny.model(architecture, hf.AutoModel))


@dataclass
class Everything:
    bases: Path
    folder: Path

    def __call__(self, hardware, reporter, judge):
        reporter.say("once")
        results = {
            "judged": judge.score([Request("a", ("good good",))]),
            "processes": hardware.accelerator.num_processes,
        }
        results |= {name: self.two_steps(name, hardware) for name in METHODS}
        results |= {name: self.reward_model(name, name, votes(22), hardware, reporter) for name in ("llama", "bert")}
        results["tournament"] = self.reward_model("tournament", "bert", tournament(9, (1, 0)), hardware, reporter)
        return results

    def two_steps(self, name, hardware):
        """With a checkpoint between them. After one update, Adam's first moment is a tenth of the gradient."""
        first, second, checkpoints = METHODS[name](hardware), METHODS[name](hardware), Checkpoints(self.folder / name)
        first.corpus = second.corpus = corpus_for(first)
        steps = [first.step(1)]
        gradients = {key: 10 * whole(tensor).cpu() for key, tensor in first.state().items() if key.endswith("exp_avg")}
        checkpoints.save(first, Progress(step=1))
        checkpoints.restore(second)
        steps.append(second.step(2))
        blocks = [tensor for key, tensor in first.policy.model.named_parameters() if ".0." in key and tensor.ndim > 1]
        return {
            "gradients": gradients,
            "metrics": [{key: x for key, x in step.metrics.items() if not key.startswith("time/")} for step in steps],
            "answers": [row["response"] for step in steps for row in step.audit],
            "held": sum(local(tensor).numel() for tensor in blocks) / sum(tensor.numel() for tensor in blocks),
            "sharded": all(map(is_slice, blocks)),
        }

    def reward_model(self, name, architecture, comparisons, hardware, reporter):
        settings, folder = RewardTraining(batch_size=7, learning_rate=1e-3), self.folder / name
        base, typical = find_model(str(self.bases / architecture)), (tiny.prompts(3), [" good", " bad", " so so"])
        Fitting(base, settings, 1, 0, comparisons, [], [], typical, [], folder, folder / "output")(hardware, reporter)
        return hardware.group.is_main and load_file(folder / "output/model.safetensors")


def timeout_of_the_meeting(hardware, reporter):
    return torch.distributed.distributed_c10d._get_default_store().timeout


def fail_in_the_second(hardware, reporter):
    reporter.say("both have started")
    hardware.group.broadcast(None)
    if hardware.group.rank == 1:
        raise InputError("the second process's own words")
    hardware.group.add_up([torch.ones(1)])


class AbortsWhenFreed:
    def __del__(self, abort=os.abort):
        abort()


def abort_in_teardown(folder, hardware, reporter):
    """Does every time what gloo's threads do now and then, and leaves an exit handler that makes a file."""
    os.kept_until_teardown = AbortsWhenFreed()
    atexit.register((folder / f"left-{hardware.group.rank}").touch)
    return "finished"
