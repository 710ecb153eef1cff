"""Sampling through vLLM and SGLang, against stand-ins that hold a real model."""

import pytest
import torch
from filelock import FileLock
from pydantic import ValidationError

from rlhf_core.distributed.settings import HardwareSettings, ServerSettings
from rlhf_core.episodes.play import play
from rlhf_core.errors import InputError, PassingFault, RlhfError
from rlhf_core.generation.servers.process import ensure_running, release_servers
from rlhf_core.generation.servers.transfers import Transfers
from rlhf_core.generation.servers.vllm import require_private_address
from tests import inference_server, tiny
from tests.core.episodes.test_play import Asking
from tests.core.policy.training import make_ppo
from tests.servers import free_ports

BOTH = pytest.mark.parametrize("server", ["vllm", "sglang"], indirect=True)
SMALL = {"algorithm": "rloo", "batch_size": 4, "max_new_tokens": 4, "epochs": 1, "learning_rate": 1e-3}


@pytest.fixture
def server(request, tmp_path):
    """It starts with other weights than any policy's."""
    kind = getattr(request, "param", "vllm")
    with inference_server.serving(kind, tiny.save(tmp_path / "model", tiny.model(seed=9))) as engine:

        def hardware(**options):
            return tiny.cpu(generator=kind, server={"url": engine.url, "folder": str(tmp_path / "shared")} | options)

        engine.hardware = hardware
        yield engine
    release_servers()


def gap_of(policy):
    answers = tiny.replies(policy, tiny.prompts(3), seed=0)
    own = policy.decoder.log_probs([answer.exchange for answer in answers])
    return (own - torch.cat([answer.log_probs for answer in answers])).abs().max()


def count(server, word):
    return sum(word in route for route in server.calls)


@BOTH
def test_the_server_follows_training_and_each_rollout_records_its_version(server):
    rloo = make_ppo(hardware=server.hardware(), temperature=0.7, **SMALL)
    for number in (1, 2, 3):
        step = rloo.step(number)
        rloo.policy.weights_changed(number)
        assert step.metrics["policy/generator_gap_max"] < 1e-4
        assert {row["policy_step"] for row in step.audit} == {str(number - 1)}
    assert abs(step.metrics["policy/kl"]) > 0.01


@BOTH
@pytest.mark.parametrize("adapters", [True, False])
def test_with_lora_only_the_adapter_travels_and_the_reference_samples_without_it(server, adapters):
    rloo = make_ppo(hardware=server.hardware(adapters=adapters), lora={"rank": 2}, **SMALL | {"learning_rate": 0.02})
    for number in (1, 2):
        rloo.step(number)
        rloo.policy.weights_changed(number)
    reference = rloo.source.anchors.original
    assert max(gap_of(rloo.policy), gap_of(reference), gap_of(rloo.policy)) < 1e-4
    assert abs(rloo.step(3).metrics["policy/kl"]) > 0.01
    whole_transfers = count(server, "collective_rpc") + count(server, "update_weights")
    assert (whole_transfers, len(server.adapters)) == ((1, 1) if adapters else (5, 0))


@BOTH
def test_episodes_are_played_through_the_server(server):
    keys = {"chat": True, "max_new_tokens": 12, "stop_after": tuple(tiny.WORDS[::2])}
    policy = tiny.policy(hardware=server.hardware(), **keys)
    episodes = play(policy, tiny.prompts(3), seed=0, environment=Asking([0, 1, 2]))
    assert [len(episode.turns) for episode in episodes] == [1, 2, 3]
    own = policy.decoder.log_probs([episode.answer.exchange for episode in episodes])
    torch.testing.assert_close(own, torch.cat([episode.answer.log_probs for episode in episodes]), atol=1e-4, rtol=0)


def test_policies_take_turns_and_weights_are_sent_only_when_the_server_lacks_them(server, tmp_path):
    first, second = (tiny.policy(hardware=server.hardware(), seed=seed) for seed in (0, 1))
    assert max(map(gap_of, [first, first, second, first])) < 1e-4
    assert count(server, "collective_rpc") == count(server, "reset_prefix_cache") == 3
    assert len(list(tmp_path.glob("shared/**/*.safetensors"))) == 1

    server.model.load_state_dict(tiny.model(seed=9).state_dict())  # as after a restart
    assert gap_of(first) < 1e-4
    release_servers()
    assert not list(tmp_path.glob("shared/**/*.safetensors"))


def test_the_base_is_sent_again_to_a_server_that_restarts_between_two_adapters(server):
    rloo = make_ppo(hardware=server.hardware(), lora={"rank": 2}, **SMALL)
    rloo.step(1)
    rloo.policy.weights_changed(1)
    server.adapters.clear()
    server.model.load_state_dict(tiny.model(seed=9).state_dict())
    assert gap_of(rloo.policy) < 1e-4


def test_a_transfer_that_failed_is_made_again(server):
    policy = tiny.policy(hardware=server.hardware())
    server.faults |= {"busy", "ignores weights"}
    with pytest.raises(PassingFault):
        gap_of(policy)
    server.faults.clear()
    assert gap_of(policy) < 1e-4


def test_a_server_that_keeps_its_old_weights_is_caught_however_small_the_steps(server):
    policy = tiny.policy(hardware=server.hardware())
    gap_of(policy)
    server.faults.add("ignores weights")

    def creep():
        for version in range(1, 100):
            policy.model.transformer.ln_f.weight.mul_(1.002)
            policy.weights_changed(version)
            assert gap_of(policy) < 0.1

    with pytest.raises(RlhfError, match="answers exactly as it did before"):
        creep()


@pytest.mark.parametrize(
    ("server", "fault", "error", "message"),
    [
        ("vllm", "other tokenizer", InputError, "another tokenizer"),
        ("vllm", "ignores weights", RlhfError, "was sent the policy's weights, but"),
        ("vllm", "raw log-probs", InputError, "--logprobs-mode processed_logprobs"),
        ("vllm", "forces top-k", InputError, "--generation-config vllm"),
        ("vllm", "other positions", InputError, "after long prompts"),
        ("vllm", "short context", InputError, "context may be too short"),
        ("vllm", "busy", PassingFault, "keeps its old weights' cache"),
        ("vllm", "aborts", PassingFault, "aborted"),
        ("vllm", "dies", PassingFault, "has died"),
        ("vllm", "hangs", PassingFault, "has not answered"),
        ("sglang", "logit_bias", InputError, "adds logit_bias to every request"),
    ],
    indirect=["server"],
)
def test_a_faulty_server_is_refused_with_the_cause(server, fault, error, message):
    server.faults.add(fault)
    policy = tiny.policy(hardware=server.hardware(timeout=0.2 if fault == "hangs" else 60))
    with pytest.raises(error, match=message):
        gap_of(policy)
    server.faults.clear()
    assert gap_of(tiny.policy(hardware=server.hardware())) < 1e-4


def test_the_key_comes_from_the_environment(server, monkeypatch):
    server.key = "secret"
    with pytest.raises(InputError, match="api_key_env"):
        gap_of(tiny.policy(hardware=server.hardware()))
    monkeypatch.setenv("SERVER_KEY", "secret")
    assert gap_of(tiny.policy(hardware=server.hardware(api_key_env="SERVER_KEY"))) < 1e-4


def test_a_command_is_not_run_over_another_server_and_its_failure_is_quoted(server):
    with pytest.raises(PassingFault, match="is running at"):
        gap_of(tiny.policy(hardware=server.hardware(command="false")))
    assert not count(server, "collective_rpc")
    unused = f"http://127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(InputError, match=r"ended before it served \(no such model\)"):
        gap_of(tiny.policy(hardware=server.hardware(url=unused, command="echo no such model; exit 1")))


def test_weights_that_another_run_sends_in_mid_batch_are_noticed(server):
    policy = tiny.policy(hardware=server.hardware())
    gap_of(policy)
    sample = server.sample

    def replace_the_weights(prompt, *arguments):
        if len(prompt) > 1:
            server.model.load_state_dict(tiny.model(seed=9).state_dict())
        return sample(prompt, *arguments)

    server.sample = replace_the_weights
    with pytest.raises(PassingFault, match="other weights as it sampled"):
        gap_of(policy)


def test_a_loading_server_keeps_a_second_from_starting_and_gets_time_to_shut_down(tmp_path):
    script = f"trap 'sleep 0.3; touch {tmp_path}/clean; exit' TERM; sleep 60 & wait"
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    settings = {"url": url, "folder": str(tmp_path), "command": f'A=1 sh -c "{script}"', "start_timeout": 3}
    hardware = HardwareSettings(generator="vllm", server=settings)
    with FileLock(Transfers(hardware.server).folder / "lock"), pytest.raises(PassingFault, match="Another run"):
        ensure_running(hardware)
    with pytest.raises(RlhfError, match="Nothing answers"):
        ensure_running(hardware)
    assert (tmp_path / "clean").exists()


@pytest.mark.parametrize(("host", "folder"), [("127.0.0.1", "file"), ("gpu", "unmounted")])
def test_a_folder_that_cannot_hold_the_weights_is_named(tmp_path, host, folder):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"hardware\.server\.folder"):
        Transfers(ServerSettings(url=f"http://{host}:8000", folder=str(tmp_path / folder)))


def test_a_vllm_that_strangers_can_reach_is_refused():
    """Only the addresses' digits are read. Nothing is sent to them."""
    for host in ("127.0.0.1", "10.1.2.3"):
        require_private_address(f"http://{host}:8000")
        ServerSettings(url="http://127.0.0.1:8000", command=f"vllm serve m --host {host}")
    with pytest.raises(InputError, match="public address"):
        require_private_address("http://1.2.3.4:8000")
    for host in ("", "--host 0.0.0.0", "--host=::", "--host 1.2.3.4"):
        with pytest.raises(ValidationError, match="or a private address"):
            ServerSettings(url="http://127.0.0.1:8000", command=f"vllm serve m {host}")


@pytest.mark.parametrize(
    ("server", "message"),
    [(None, "needs the server's address"), ({"url": "gpu:8000"}, "such as"), ({"url": "http://gpu"}, "shared folder")],
)
def test_incomplete_settings_are_refused(server, message):
    with pytest.raises(ValidationError, match=message):
        HardwareSettings(generator="vllm", server=server)


@BOTH
@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_a_server_serves_the_answers_that_the_built_in_generator_does(server, penalty):
    serving = {"max_new_tokens": 12, "repetition_penalty": penalty}
    through_server = tiny.policy(hardware=server.hardware(), serving=serving)
    answers = [
        [answer.text for answer in tiny.replies(policy, tiny.prompts(3), 0, mode="served")]
        for policy in (through_server, tiny.policy(serving=serving))
    ]
    assert answers[0] == answers[1]
    # SGLang's penalty is not that of transformers, so it is not asked for one.
    is_asked = count(server, "completions") + count(server, "generate") > 0
    assert is_asked == (penalty == 1 or "VLLM" in type(through_server.generator).__name__)


@BOTH
def test_a_server_is_sent_the_served_cut_of_the_softmax(server):
    narrow = tiny.policy(hardware=server.hardware(), serving={"temperature": 2, "top_k": 5, "top_p": 0.01})
    sampled, greedy = (
        tiny.replies(narrow, tiny.prompts(3), 0, mode="greedy" if greedy else "served") for greedy in (False, True)
    )
    assert [answer.text for answer in sampled] == [answer.text for answer in greedy]
