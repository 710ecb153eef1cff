"""A round on distilgpt2 through a real inference server, which is killed in mid-run.

    make sglang-check
    make vllm-check

Some of their sockets listen on every interface, so all of it runs in a network namespace that has only loopback.
Arguments after the server's name go to `rlhf run`.
"""

import json
import os
import secrets
import shlex
import sys
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import psutil

from rlhf_core.models.storage.finding import find_model
from rlhf_pipeline.flows import Project
from tests import ROOT, tiny
from tests.operations.kills import RLHF
from tests.servers import ISOLATED, eventually

POLICY = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTIMENT = {"kind": "model", "model": CLASSIFIER, "label": "POSITIVE"}
# The demo, with its classifier as the reward itself.
CHANGES = {
    "rounds": 1,
    "collect": None,
    "reward": {"judge": SENTIMENT, "gate": {"probes": tiny.ANY_RISE}},  # it finds an empty text positive
    "gold": {"judge": SENTIMENT, "every": 8, "prompts": 128, "validation_prompts": 48, "best_of": None},
    "optimize.steps": 16,
    "optimize.checkpoint_every": 4,
    "optimize.overlap": True,
}
ON_A_CPU = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
    "--disable-overlap-schedule --disable-decode-cuda-graph --disable-prefill-cuda-graph --skip-server-warmup "
    "--max-total-tokens 16384"
)
KERNELS = Path(__file__).with_name("sglang_kernels")


def sglang_command(model):
    variables = f"PYTHONPATH={shlex.quote(str(KERNELS))} SGLANG_USE_CPU_ENGINE=1 SGLANG_HOST_IP=127.0.0.1"
    variables += " TORCHDYNAMO_DISABLE=1"  # it would compile its sampling, and cannot trace the stand-in kernel
    python = ROOT / "build/sglang/bin/python"
    launch = shlex.join([str(python), "-m", "sglang.launch_server", "--model-path", str(model)])
    return f'{variables} {launch} --host 127.0.0.1 --port 30000 --admin-api-key "$KEY" {ON_A_CPU}'


def vllm_command(model):
    variables = "VLLM_HOST_IP=127.0.0.1 VLLM_CPU_KVCACHE_SPACE=1 VLLM_CPU_OMP_THREADS_BIND=nobind TORCHDYNAMO_DISABLE=1"
    python = ROOT / "build/vllm/bin/python"  # `vllm serve` looks its package up by a name that this build lacks
    launch = shlex.join([str(python), "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)])
    options = "--logprobs-mode processed_logprobs --generation-config vllm --dtype float32 --enforce-eager"
    return f'{variables} {launch} --host 127.0.0.1 --port 30000 --api-key "$KEY" {options}'


def server_processes(server, run):
    return [child for child in run.children(recursive=True) if server in " ".join(child.cmdline()[:3]).lower()]


def play(server, folder, model, arguments):
    workspace = folder / "workspace"
    command = {"sglang": sglang_command, "vllm": vllm_command}[server](model)
    where = {"url": "http://127.0.0.1:30000", "api_key_env": "KEY", "folder": str(folder / "shared")}
    hardware = {"generator": server, "server": where | {"command": command}}
    settings = [f"--set={key}={json.dumps(value)}" for key, value in (CHANGES | {"hardware": hardware}).items()]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "KEY": secrets.token_hex(16)}
    command = [*ISOLATED, RLHF, "run", "demo", *settings, *arguments, "--workspace", workspace, "--json"]
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        run = psutil.Popen(command, env=environment, stdout=out, stderr=err)
    try:
        eventually(lambda: list(workspace.glob("work/*/optimize/*/step-*")) or run.poll() is not None, 3600)
        assert run.poll() is None, "\n".join(path.read_text() for path in [*folder.rglob("server.log"), folder / "err"])
        for process in server_processes(server, run):
            process.kill()
        code = run.wait()
    finally:
        if run.poll() is None:
            run.kill()
    said = (folder / "err").read_text()
    print(said)
    assert code == 0
    assert said.count("Starting the inference server") == 2
    assert "Resuming after step 4" in said
    (entry,) = json.loads((folder / "out").read_text())["rounds"]
    assert entry["promoted"], entry["reason"]

    metrics = Project("demo", workspace=workspace).metrics().dropna(subset="policy/generator_gap")
    print(metrics[["step", "proxy/reward", "policy/kl", "policy/generator_gap", "policy/generator_gap_max"]])
    # A server that had kept the first weights would be at least this far from the last ones.
    last = metrics.tail(3)
    moved = fmean(last["policy/kl"] / last["policy/length"])
    gap = fmean(last["policy/generator_gap"])
    print(f"The policy has moved {moved:.3f} nats a token, and the server is {gap:.3f} from it.")
    assert gap < moved / 2


if __name__ == "__main__":
    started = time.monotonic()
    policy = find_model(POLICY).folder  # the namespace has no network to download through
    find_model(CLASSIFIER)
    with TemporaryDirectory() as temporary:
        play(sys.argv[1], Path(temporary), policy, sys.argv[2:])
    print(f"Passed, in {(time.monotonic() - started) / 60:.0f} minutes.")
