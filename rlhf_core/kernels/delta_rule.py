"""One decoding step of the gated delta rule (Yang et al. 2025), the linear attention of Qwen 3.5, for a CPU.

transformers' reference version makes five tensors of the state's size for each token, which takes as long as all
the rest of a step. This one updates the state in place.

Shapes: N rows, H value heads, K key size, V value size.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

REFERENCE_NAME = "torch_recurrent_gated_delta_rule"
NORM_EPSILON = 1e-6


@contextmanager
def in_place_delta_rule(layers: nn.Module) -> Iterator[None]:
    """Have the model's code take this step inside the block. It is for decoding only, since it has no gradient."""
    model_code = sys.modules.get(type(layers).__module__)
    reference = getattr(model_code, REFERENCE_NAME, None)
    if reference is None:
        yield
        return
    setattr(model_code, REFERENCE_NAME, partial(_step_or_reference, reference))
    try:
        yield
    finally:
        setattr(model_code, REFERENCE_NAME, reference)


def _step_or_reference(reference: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    state = options.get("initial_state")
    is_a_plain_step = query.shape[1] == 1 and options.get("use_qk_l2norm_in_kernel")
    if state is None or not is_a_plain_step or not query.is_cpu:
        return reference(query, key, value, **options)
    state = state.float().contiguous()
    with torch.autocast("cpu", enabled=False):
        output = _step(state, query[:, 0], key[:, 0], value[:, 0], options["g"][:, 0], options["beta"][:, 0])
    return output[:, None].to(query.dtype), state


def _step(state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Update the state S [N, H, K, V], and return the output [N, H, V].

    With unit vectors q and k:  S ← decay·S;  S ← S + kᵀ·β·(v - k·S);  output = q·S / √K.
    """
    _, heads, key_size, _ = state.shape
    query, key = (_unit(x.float()).repeat_interleave(heads // x.shape[1], 1)[:, :, None] for x in (query, key))
    state.mul_(log_decay.float().exp()[:, :, None, None])
    correction = beta.float()[:, :, None, None] * (value.float()[:, :, None] - key @ state)
    state.addcmul_(key.mT, correction)
    return (query @ state)[:, :, 0] / key_size**0.5


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
