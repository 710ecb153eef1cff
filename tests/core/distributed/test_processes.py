"""Two processes, really started, against one."""

import os
from contextlib import suppress
from functools import partial

import psutil
import pytest
import torch
import transformers as hf

from rlhf_core.distributed.group import Group
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.distributed.workers.launch import run_across
from rlhf_core.distributed.workers.worker import COLLECTIVE_TIMEOUT
from rlhf_core.errors import InputError
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.runtime.reporter import Reporter
from tests import ROOT, tiny
from tests.core.distributed import spread
from tests.core.policy.training import Scoring


class Listening(Reporter):
    def __init__(self):
        self.said = []

    def say(self, message):
        self.said.append(message)


def listening_addresses():
    addresses = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # other tests' children may be ending
            if "rlhf_core.distributed" in " ".join(process.cmdline()):
                addresses |= {socket.laddr.ip for socket in process.net_connections() if socket.status == "LISTEN"}
    return addresses


class LookingJudge(Scoring):
    """Looks at the workers' sockets while they wait for its scores, when none can have ended."""

    def score(self, requests):
        self.addresses = listening_addresses()
        return super().score(requests)


def run(folder, name, **hardware):
    settings = HardwareSettings(precision="fp32", micro_batch_tokens=23, **hardware)
    work, reporter, judge = spread.Everything(folder, folder / name), Listening(), LookingJudge()
    results = run_across(settings, folder / "processes", work, reporter, judge=judge)
    assert (results["judged"], len(judge.requests), reporter.said.count("once")) == ([2.0], 1, 1)
    if settings.world_size > 1:
        assert judge.addresses, "the workers listen for each other, so their sockets were missed"
        assert judge.addresses <= {"127.0.0.1", "::1"}
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spread")
    spread.write_bases(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        yield folder


@pytest.fixture(scope="module")
def alone(folder):
    return run(folder, "alone")


@pytest.fixture(scope="module", params=["ddp", "fsdp", pytest.param("fsdp by blocks", marks=pytest.mark.long)])
def together(request, folder):
    strategy, _, by_blocks = request.param.partition(" ")
    options = {"gradient_checkpointing": request.param == "fsdp", "gather_to_sample": not by_blocks}
    results = run(folder, request.param, processes=2, strategy=strategy, **options)
    assert results["processes"] == 2
    return results | {"strategy": request.param}


@pytest.mark.parametrize("method", spread.METHODS)
def test_two_processes_give_the_gradients_answers_and_metrics_of_one(alone, together, method):
    results, expected = together[method], alone[method]
    assert expected["gradients"]
    assert expected["answers"] or method in ("dpo", "sft")  # these two sample nothing
    assert results["answers"] == expected["answers"]
    torch.testing.assert_close(results["gradients"], expected["gradients"], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(results["metrics"], expected["metrics"], atol=2e-3, rtol=2e-3)
    sharded = together["strategy"] != "ddp"
    assert (results["sharded"], results["held"]) == (sharded, pytest.approx(0.5 if sharded else 1, abs=0.02))


@pytest.mark.gpu
def test_two_gpus_that_shard_give_the_gradients_and_answers_of_one(folder):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    one = run(folder, "one GPU", device="cuda")
    two = run(folder, "two GPUs", device="cuda", processes=2, strategy="fsdp")
    for method in spread.METHODS:
        assert two[method]["sharded"]
        assert two[method]["answers"] == one[method]["answers"]
        torch.testing.assert_close(two[method]["gradients"], one[method]["gradients"], atol=1e-4, rtol=1e-3)


@pytest.mark.long
def test_a_worker_waits_for_a_slow_one_at_their_first_meeting_as_at_any_other(folder):
    settings = HardwareSettings(processes=2)
    assert run_across(settings, folder / "processes", spread.timeout_of_the_meeting, Listening()) == COLLECTIVE_TIMEOUT


@pytest.mark.parametrize("base", ["llama", "bert", "tournament"])
def test_two_processes_give_the_reward_model_of_one(folder, alone, together, base):
    """By their scores: Adam makes a whole step of the rounding noise in a gradient that should be zero."""
    texts = tiny.tokenizer()(
        [f"{prompt} {word}" for prompt in tiny.prompts(9) for word in ("good", "bad")], return_tensors="pt"
    )
    one, two = (
        hf.AutoModelForSequenceClassification.from_pretrained(folder / name / base / "output")(**texts).logits
        for name in ("alone", together["strategy"])
    )
    assert together[base].keys() == alone[base].keys()
    assert base == "tournament" or (one[::2] > one[1::2]).all()  # a tournament's votes are not on these words
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)


def test_a_sharded_checkpoint_is_resumed_by_one_process(folder, together):
    checkpoints = Checkpoints(folder / together["strategy"] / "ppo")
    writers = {path.name.partition("-model")[0] for path in checkpoints.folder.glob("step-*/state/*")}
    assert len(writers) == 2
    ppo = spread.METHODS["ppo"](tiny.cpu(micro_batch_tokens=23))
    ppo.corpus = spread.corpus_for(ppo)
    assert checkpoints.restore(ppo).step == 1
    metrics = ppo.step(2).metrics
    expected = together["ppo"]["metrics"][1]
    torch.testing.assert_close({name: metrics[name] for name in expected}, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.long
def test_one_processs_error_ends_the_others_and_is_the_one_shown(folder):
    def workers():
        processes = psutil.process_iter(["cmdline"])
        return [process for process in processes if str(folder / "processes") in (process.info["cmdline"] or ())]

    class Counting(Reporter):
        def say(self, message):
            self.workers = len(workers())

    reporter = Counting()
    with pytest.raises(InputError, match="second process's own words"):
        run_across(HardwareSettings(processes=2), folder / "processes", spread.fail_in_the_second, reporter)
    assert reporter.workers == 2
    assert not workers()


@pytest.mark.usefixtures("folder")  # which lets the workers import `spread`
def test_finished_workers_run_their_exit_handlers_and_cannot_crash_in_teardown(tmp_path):
    work = partial(spread.abort_in_teardown, tmp_path)
    assert run_across(HardwareSettings(processes=2), tmp_path / "processes", work, Listening()) == "finished"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["left-0", "left-1"]


@pytest.mark.parametrize("sizes", [[], [5], [1, 1], [9, 1, 1, 1], [1, 1, 1, 9], [2] * 7])
def test_shares_cover_every_item_once(sizes):
    shares = Group(0, 3).shares(sizes)
    assert [index for share in shares for index in range(len(sizes))[share]] == list(range(len(sizes)))
