"""Packed attention, the KV cache and the fused head, against the plain Hugging Face forward."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlhf_core.generation import drawing
from rlhf_core.generation.policy import Policy
from rlhf_core.kernels import head, long_attention, packed_layout, products
from rlhf_core.kernels.attention import Attention
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import Sampling
from rlhf_core.models.trunk import TUNED, VERIFIED, VERIFIED_PADDED
from tests import tiny
from tests.core.policy.training import make_ppo

# The path of each architecture that is not known to take the fast one. For most, the checks at load find it.
OTHERS = {"gpt_neox": "fast", "cohere": "fast", "bloom": "plain", "mamba": "row by row"}
OTHERS |= dict.fromkeys(sorted(VERIFIED_PADDED), "plain")
EVERY = [*sorted(VERIFIED), *OTHERS]
EPISODES = [
    Exchange((1, 8, 9, 10, 11, 12, 13), (6, 7, 8, 9, 10, 11, 2)),
    Exchange((1,), (2,)),
    Exchange((1, 14, 15), (0, 16, 6)),
    # These share, in turn: a prompt; that and the start of a response; all of it; and part of a prompt.
    Exchange((1, 9, 8, 7, 6, 9), (7, 7, 8, 2)),
    Exchange((1, 9, 8, 7, 6, 9), (8, 9, 2)),
    Exchange((1, 9, 8, 7, 6, 9), (8, 9, 10, 11)),
    Exchange((1, 9, 8, 7, 6, 9), (8, 9, 10, 11)),
    Exchange((1, 9, 8, 7, 12), (2,)),
]


def uneven_model(architecture, **options):
    """Norms and biases start at one and zero, which would hide their misuse. Here they do not."""
    model = tiny.model(architecture, **options)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def plain_forward(model, exchange, temperature=1.0):
    tokens = torch.tensor([exchange.prompt + exchange.response], device=model.device)
    logits = model(tokens).logits[0, len(exchange.prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(tokens[0, len(exchange.prompt) :]), distribution.entropy()


@pytest.mark.parametrize("architecture", EVERY)
def test_values_and_gradients_equal_the_plain_forward(architecture, device, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 100)
    monkeypatch.setattr(head, "GPU_CHUNK_LOGITS", 100)
    plain = uneven_model(architecture).to(device)
    decoder = Decoder(copy.deepcopy(plain), tiny.on(device), temperature=0.7)
    weights = torch.linspace(-1, 2, 27, device=device)

    log_probs, entropy = map(torch.cat, zip(*(plain_forward(plain, e, 0.7) for e in EPISODES), strict=True))
    expected = (weights * (log_probs + 0.3 * entropy)).sum()
    expected.backward()
    scored = decoder.loss(EPISODES, TokenLoss(lambda at, p, h: (weights[at] * (p + 0.3 * h)).sum(), uses_entropy=True))
    scored.loss.backward()

    assert decoder.path == OTHERS.get(architecture, "fast")
    torch.testing.assert_close(scored.log_probs, log_probs.detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(decoder.log_probs(EPISODES), log_probs.detach(), atol=1e-4, rtol=0)
    for (name, parameter), other in zip(decoder.model.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, other.grad, atol=2e-4, rtol=1e-3, msg=name)


@pytest.mark.parametrize("chunk_logits", [100, 10**6], ids=["several chunks", "one chunk"])
def test_a_loss_of_whole_responses_has_the_plain_gradient(chunk_logits, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", chunk_logits)
    plain = tiny.model("llama")
    decoder = Decoder(copy.deepcopy(plain), tiny.cpu())

    def loss(log_probs):
        return -torch.nn.functional.logsigmoid(0.1 * (log_probs[0::2] - log_probs[1::2])).sum()

    expected = loss(torch.stack([plain_forward(plain, exchange)[0].sum() for exchange in EPISODES]))
    expected.backward()
    value = decoder.loss_of_responses(EPISODES, loss)
    value.backward()
    torch.testing.assert_close(value, expected)
    for parameter, other in zip(decoder.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, other.grad, atol=2e-5, rtol=1e-3)


def test_a_model_that_does_something_unknown_to_its_logits_runs_row_by_row():
    plain = tiny.model("gpt_neox")
    plain.register_forward_hook(lambda model, inputs, output: output.__setitem__("logits", output.logits.tanh()))
    decoder = Decoder(copy.deepcopy(plain), tiny.cpu())
    assert decoder.path == "row by row"
    expected = torch.cat([plain_forward(plain, exchange)[0] for exchange in EPISODES])
    torch.testing.assert_close(decoder.log_probs(EPISODES), expected.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("long_from", [2, 384])
@pytest.mark.parametrize("architecture", sorted(TUNED))
def test_in_bf16_the_error_is_about_that_of_the_plain_forward_in_bf16(architecture, long_from, device, monkeypatch):
    monkeypatch.setattr(long_attention, "FEWEST_KEYS", long_from)
    monkeypatch.setattr(long_attention, "FEWEST_QUERIES", long_from)
    monkeypatch.setattr(long_attention, "STRIP", 3)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 300)
    monkeypatch.setattr(products, "STRIP_ROWS", 8)
    exact, rounded, fast = (tiny.model(f"wide-{architecture}", initializer_range=0.1).to(device) for _ in range(3))
    weights = torch.linspace(-1, 2, 27, device=device)

    def with_gradient(model, log_probs):
        return log_probs.detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    def plainly(model):
        with torch.autocast(device, torch.bfloat16, enabled=model is rounded):
            logits = [model(torch.tensor([e.inputs], device=device)).logits[0, len(e.prompt) - 1 :] for e in EPISODES]
        tokens = torch.tensor([token for exchange in EPISODES for token in exchange.response], device=device)
        log_probs = torch.distributions.Categorical(logits=torch.cat(logits).float()).log_prob(tokens)
        (weights @ log_probs).backward()
        return with_gradient(model, log_probs)

    decoder = Decoder(fast, tiny.on(device, precision="bf16"))
    scored = decoder.loss(EPISODES, TokenLoss(lambda at, p, _: weights[at] @ p))
    scored.loss.backward()
    for truth, plain, ours in zip(plainly(exact), plainly(rounded), with_gradient(fast, scored.log_probs), strict=True):
        assert 0 < (ours - truth).norm() < 2 * (plain - truth).norm()


@pytest.mark.parametrize("window", [None, 0])
def test_only_a_long_sequence_in_bf16_is_attended_in_strips(window, monkeypatch):
    """Some configurations write 0 for no window."""
    lengths = []

    def noting_the_length(query, *others):
        lengths.append(query.shape[2])
        return long_attention.attend_long(query, *others)

    monkeypatch.setattr(packed_layout, "attend_long", noting_the_length)
    model = tiny.model("mistral", sliding_window=window, max_position_embeddings=512)
    decoder = Decoder(model, tiny.cpu(precision="bf16"))
    lengths.clear()
    log_probs = decoder.log_probs([Exchange((1, 6), (7, 8, 9) * 150), Exchange((1, 9), (7, 8))])
    assert log_probs.isfinite().all() and len(lengths) == 2 and min(lengths) > 450  # once in each layer


@pytest.mark.parametrize("level", [0, 200], ids=["small scores", "large scores"])
@pytest.mark.parametrize(("prefix", "window"), [(0, None), (43, None), (70, 50), (0, 200)])
def test_long_attention_has_the_plain_output_and_gradient_to_the_rounding_of_bf16(prefix, window, level):
    """Some families, such as Qwen 2.5, have scores so large that bf16 cannot hold their differences."""
    torch.manual_seed(0)
    query, key, value = (
        torch.randn(1, heads, count, 16).bfloat16().float() for heads, count in [(6, 300 - prefix), (2, 300), (2, 300)]
    )
    query[..., 0] = 4
    key[..., 0] = level
    inputs = [part.requires_grad_() for part in (query, key, value)]
    behind = torch.arange(prefix, 300)[:, None] - torch.arange(300)
    visible = (behind >= 0) & (behind < (window or 300))
    scores = (query @ key.repeat_interleave(3, 1).mT / 4).masked_fill(~visible, -torch.inf)
    expected = scores.softmax(-1) @ value.repeat_interleave(3, 1)

    attention = Attention(scale=0.25, window=window, softcap=None)
    output = long_attention.attend_long(*inputs, attention).float()
    assert (output - expected).norm() < 0.005 * expected.norm()
    upstream = torch.randn_like(output)
    for ours, exact in zip(*(torch.autograd.grad(one, inputs, upstream) for one in (output, expected)), strict=True):
        assert (ours - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("architecture", sorted(TUNED))
def test_in_bf16_a_frozen_model_is_stored_in_bf16_and_scores_as_the_trainable_one(architecture, device):
    """The vocabulary is wide too, so the output layer is cast unless it is tied to the embeddings."""

    def load(trainable):
        model = tiny.model(f"wide-{architecture}", vocab_size=80)
        hardware = tiny.on(device, precision="bf16")
        return Policy(model, tiny.tokenizer(), Sampling(max_new_tokens=8), hardware, trainable=trainable)

    frozen, trainable = load(False), load(True)
    embeddings = [module.weight for module in frozen.model.modules() if isinstance(module, torch.nn.Embedding)]
    matrices = {parameter for parameter in frozen.model.parameters() if parameter.ndim == 2} - set(embeddings)
    assert {matrix.dtype for matrix in matrices} == {torch.bfloat16}
    assert {parameter.dtype for parameter in [*embeddings, *trainable.model.parameters()]} == {torch.float32}
    assert torch.equal(frozen.decoder.log_probs(EPISODES), trainable.decoder.log_probs(EPISODES))


@pytest.mark.parametrize(("precision", "rounding"), [("fp32", 1e-4), ("bf16", 0.2)])
def test_a_ppo_step_starts_at_its_reference_and_moves_every_weight(device, precision, rounding):
    ppo = make_ppo("wide-llama", hardware=tiny.on(device, precision=precision), epochs=1, learning_rate=1e-5)
    before = copy.deepcopy(ppo.policy.model.state_dict())
    metrics = ppo.step(1).metrics
    assert abs(metrics["policy/kl"]) < rounding
    assert metrics["policy/sampler_gap"] < rounding
    for name, weight in ppo.policy.model.state_dict().items():
        assert (weight.device.type, weight.dtype) == (device, torch.float32)
        assert 0 < (weight - before[name]).abs().max() < 2e-5, name  # Adam's first step is at most its rate


@pytest.mark.parametrize("architecture", EVERY)
@pytest.mark.parametrize("decoding", ["shrinking", "fixed"])
def test_sampled_log_probs_equal_the_plain_forward(architecture, decoding, device, monkeypatch):
    """Prompts are shared, and the batch is refilled."""
    monkeypatch.setattr(drawing, "STEPS_BETWEEN_CHECKS", 2)
    monkeypatch.setattr(drawing, "MOST_STEPS_FOR_A_GRAPH", 6)
    hardware = tiny.on(device, micro_batch_tokens=12, decoding=decoding, sampling_rows=10)
    sampling = Sampling(max_new_tokens=12, temperature=1.3)
    policy = Policy(uneven_model(architecture), tiny.tokenizer(), sampling, hardware)
    plain = uneven_model(architecture).to(device)
    answers = tiny.replies(
        policy, ["the film is very very old", "a", "a", "the book", "red blue red", "the film is very new"] * 4, seed=0
    )
    assert len({len(answer.log_probs) for answer in answers}) > 2  # rows did drop out on the way
    for answer in answers:
        log_probs, entropy = plain_forward(plain, answer.exchange, 1.3)
        torch.testing.assert_close(answer.log_probs, log_probs.detach(), atol=1e-4, rtol=0)
        torch.testing.assert_close(answer.entropies, entropy.detach(), atol=1e-4, rtol=0)


def test_samples_follow_the_whole_softmax_whatever_the_generation_config_says():
    model = tiny.model()
    model.generation_config.update(do_sample=True, top_k=1, top_p=0.1, repetition_penalty=5.0, temperature=0.1)
    expected = tiny.model()(torch.tensor([[1, 8]])).logits[0, -1].div(2).softmax(-1).detach()
    sampling = Sampling(max_new_tokens=1, temperature=2)
    policy = Policy(model.train(), tiny.tokenizer(), sampling, tiny.cpu(sampling_rows=4000), trainable=True)
    drawn = torch.tensor([answer.exchange.response[0] for answer in tiny.replies(policy, ["the"] * 8000, seed=0)])
    counts = drawn.bincount(minlength=len(expected))
    assert ((counts - 8000 * expected) ** 2 / (8000 * expected)).sum() < 55  # chi-squared, 26 degrees, p = 0.001
    assert not any(module.training for module in model.modules())


def test_an_answer_does_not_depend_on_its_batch():
    prompts = tiny.prompts(9)
    whole = [a.exchange for a in tiny.replies(tiny.policy(), prompts, seed=3)]
    small = tiny.policy(hardware=tiny.cpu(sampling_rows=2))
    assert [
        a.exchange for a in tiny.replies(small, prompts[:4], 3) + tiny.replies(small, prompts[4:], 3, first=4)
    ] == whole


@pytest.mark.parametrize("architecture", sorted(TUNED))
def test_the_fixed_step_has_the_same_answers_one_list_of_shapes_and_no_reading_by_the_host(architecture, monkeypatch):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            steps[-1].append((str(operation), [tuple(x.shape) for x in args if isinstance(x, torch.Tensor)]))
            return operation(*args, **kwargs or {})

    @contextmanager
    def recorded(step, device, capture):
        def record():
            steps.append([])
            with Recorder():
                step()

        step()
        yield record

    steps, fixed = [], tiny.policy(architecture, max_new_tokens=40, hardware=tiny.cpu(decoding="fixed"))
    monkeypatch.setattr(drawing, "repeating", recorded)
    answers, expected = (
        tiny.replies(p, tiny.prompts(9), 0) for p in (fixed, tiny.policy(architecture, max_new_tokens=40))
    )
    assert [(a.exchange, a.finished) for a in answers] == [(a.exchange, a.finished) for a in expected]
    assert len(steps) > 10
    assert all(step == steps[0] for step in steps)
    assert not [name for name, _ in steps[0] if "local_scalar" in name or "nonzero" in name]


def test_any_stop_token_ends_a_response():
    model = tiny.model(initializer_range=0.02)
    model.generation_config.eos_token_id = [2, 3]
    policy = Policy(model, tiny.tokenizer(chat=True), Sampling(max_new_tokens=6, stop_after=("blue",)), tiny.cpu())
    stops = {2, 3, *policy.encoder.tokenizer.convert_tokens_to_ids(["<end>", "blue"])}
    answers = tiny.replies(policy, ["the film"] * 200, seed=0)
    assert {a.exchange.response[-1] for a in answers if a.finished} == stops
    assert not any(stops & set(a.exchange.response[:-1]) for a in answers)
    assert {len(a.exchange.response) for a in answers if not a.finished} == {6}
    assert "" in [a.text for a in answers]


def test_logits_are_never_held_for_a_whole_batch(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 100)
    decoder, rows = Decoder(tiny.model(), tiny.cpu()), []
    real = decoder.head.projector.project
    monkeypatch.setattr(
        decoder.head.projector, "project", lambda to, x, **how: rows.append(len(x)) or real(to, x, **how)
    )
    decoder.loss(EPISODES, TokenLoss(lambda at, p, h: p.sum())).loss.backward()
    assert sum(rows) == sum(len(exchange.response) for exchange in EPISODES)
    assert max(rows) == 4


@pytest.mark.parametrize(("share", "tokens"), [(True, 9 + 2 + 1 + 1 + 1), (False, 9 + 8 + 9 + 9 + 5)])
def test_a_shared_start_passes_through_the_layers_once(share, tokens):
    decoder, seen = Decoder(tiny.model(), tiny.cpu(share_prompts=share)), []
    decoder.model.transformer.h[0].register_forward_hook(lambda block, inputs, output: seen.append(inputs[0].shape[1]))
    decoder.log_probs(EPISODES[3:])
    assert seen == [tokens]
