"""Checks that a server tokenizes, samples and computes as the policy does. All processes make them together."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf_core.errors import InputError, RlhfError
from rlhf_core.generation.correction import MAX_GAP
from rlhf_core.generation.generator import GenerationRequest
from rlhf_core.generation.servers.server import Completion, Server
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.encoding import Exchange

TEXT = "The film was good, wasn't it? Größe: 12345.6 你好\n\n  def f(x): return x"
PROBE_TOKENS = 8
HOT = 2.0  # a temperature at which a server that ignores it, or cuts the softmax off, stands out
HOT_ANSWERS = 4
REAL_PROMPTS = 4
NOTICEABLE = 0.02  # nats. If the policy's log-probability of a token moves this far, a server's cannot stay the same


@dataclass(frozen=True)
class WeightsCheck:
    """The server's greedy answer to a fixed prompt, with the policy's own log-probabilities of its tokens."""

    prompt: Tokens
    completion: Completion
    expected: Tensor


def require_same_tokenizer(server: Server, tokenizer: Any) -> None:
    ours = tokenizer(TEXT, add_special_tokens=False)["input_ids"]
    theirs = list(server.tokenize(TEXT))
    if theirs != ours:
        raise InputError(
            f"{server.name} has another tokenizer than the policy: it reads a test sentence as {len(theirs)} tokens "
            f"that start {theirs[:4]}, and not as {len(ours)} that start {ours[:4]}. Start it on the policy's model."
        )


def greedy_answer(server: Server, prompt: Tokens, adapter: str | None, length: int = PROBE_TOKENS) -> Completion:
    """The same weights always give the same answer, if the prompt is one token: no cache can hold a part of that."""
    request = GenerationRequest([prompt], seeds=[0], max_new_tokens=length, stop_tokens=[])
    return server.complete(request, temperature=0.0, adapter=adapter, concurrency=1)[0]


def check_transfer(
    server: Server, decoder: Decoder, prompt: Tokens, adapter: str | None, last: WeightsCheck | None
) -> WeightsCheck:
    """Raise unless the server now computes what `decoder` does. Returns the `last` for the next transfer."""
    group = decoder.hardware.group
    completion = group.from_first(lambda: greedy_answer(server, prompt, adapter))
    expected = decoder.at_temperature(1.0).log_probs([Exchange(prompt, completion.tokens)]).cpu()

    is_unchanged = last is not None and (last.prompt, last.completion) == (prompt, completion)
    if last is not None and is_unchanged and (expected - last.expected).abs().max() > NOTICEABLE:
        raise RlhfError(
            f"{server.name} accepted new weights, but answers exactly as it did before. See its log, and check that it "
            "sees `hardware.server.folder` at the same path. With LoRA, try `hardware.server.adapters: false`."
        )
    gap = _mean_gap([completion], expected)
    if not gap <= MAX_GAP:
        raise RlhfError(
            f"{server.name} was sent the policy's weights, but its log-probabilities are {gap:.2f} nats a token from "
            f"the policy's, where {MAX_GAP} are allowed. Start it on the policy's model, without quantisation."
        )
    # Small steps add up, so a server that never changes is compared with the first time that it gave this answer.
    return last if last is not None and is_unchanged else WeightsCheck(prompt, completion, expected)


def require_same_sampling(server: Server, decoder: Decoder, prompt: Tokens, adapter: str | None) -> None:
    """Raise unless the server's log-probabilities are of the whole softmax, after temperature."""
    request = GenerationRequest([prompt] * HOT_ANSWERS, range(HOT_ANSWERS), PROBE_TOKENS, stop_tokens=[])
    completions = decoder.hardware.group.from_first(lambda: server.complete(request, HOT, adapter, HOT_ANSWERS))
    exchanges = [Exchange(prompt, completion.tokens) for completion in completions]
    gap = _mean_gap(completions, decoder.at_temperature(HOT).log_probs(exchanges).cpu())
    if not gap <= MAX_GAP:
        raise InputError(
            f"{server.name} has the policy's weights, but at a temperature of {HOT:g} its log-probabilities are "
            f"{gap:.2f} nats a token from the policy's. {server.log_prob_advice}"
        )


def require_same_on_real_prompts(
    server: Server, decoder: Decoder, request: GenerationRequest, adapter: str | None
) -> None:
    """Raise unless the two agree after the request's longest prompts. Only those show how positions are encoded."""
    prompts = sorted(dict.fromkeys(request.prompts), key=len)[-REAL_PROMPTS:]
    if not prompts:
        return
    short = GenerationRequest(prompts, range(len(prompts)), min(PROBE_TOKENS, request.max_new_tokens), stop_tokens=[])
    completions = decoder.hardware.group.from_first(lambda: server.complete(short, 1.0, adapter, REAL_PROMPTS))
    exchanges = [Exchange(prompt, completion.tokens) for prompt, completion in zip(prompts, completions, strict=True)]
    gap = _mean_gap(completions, decoder.at_temperature(1.0).log_probs(exchanges).cpu())
    if not gap <= MAX_GAP:
        raise InputError(
            f"{server.name} has the policy's weights, but after long prompts its log-probabilities are {gap:.2f} nats "
            "a token from the policy's. Start it on the policy's model, with no change to its `config.json`."
        )


def still_answers(server: Server, probe: WeightsCheck, adapter: str | None) -> bool:
    """Whether the server begins its answer to the probe as it did. Later tokens may differ through rounding."""
    before = probe.completion
    now = greedy_answer(server, probe.prompt, adapter, length=1)
    return now.tokens[0] == before.tokens[0] and abs(now.log_probs[0] - before.log_probs[0]) <= MAX_GAP


def _mean_gap(completions: list[Completion], expected: Tensor) -> float:
    reported = torch.tensor([log_prob for completion in completions for log_prob in completion.log_probs])
    return float((reported - expected).abs().mean())
