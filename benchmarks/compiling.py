"""What `torch.compile` would gain on the trunk and on the decoding step, and what compiling costs.

    python benchmarks/compiling.py

Each is timed in turns with the same work as the product does it, on SmolLM2-135M.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from sampler import ANSWERS, ROWS, median_seconds
from transformers import AttentionInterface
from works.turns import SMOL, make_prompts

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.generation.policy import Policy
from rlhf_core.kernels.attention import IMPLEMENTATION
from rlhf_core.kernels.blocks import blocks_of
from rlhf_core.kernels.products import converted_weights
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_core.models.trunk import Trunk

NEW_TOKENS = 32
PROMPTS = [prompt for prompt in make_prompts(ROWS // ANSWERS, 24, 96) for _ in range(ANSWERS)]


def load(**settings: str) -> Policy:
    hardware = Hardware(HardwareSettings(**settings))
    return Policy.load(find_model(SMOL), Sampling(format="plain"), hardware, trainable=True)


def load_to_compile(**settings: str) -> Policy:
    """A policy without our fused norms, which the compiler fuses itself."""
    with patch.object(Trunk, "_fuse_kernels"):
        return load(**settings)


def compare(name: str, plain: Callable[[], object], compiled: Callable[[], object], turns: int) -> None:
    plain()
    start = time.perf_counter()
    compiled()
    first_call = time.perf_counter() - start
    before, after = median_seconds([plain, compiled], turns)
    print(f"{name}: {before:.3g} s, and {after:.3g} s compiled ({before / after:.2f}x).", end=" ")
    print(f"The first compiled call takes {first_call:.0f} s.", flush=True)


@torch.no_grad()
def time_decoding() -> None:
    """The whole step is one graph of fixed shapes, which suits the compiler best."""
    plain = load()
    compiled = load_to_compile(decoding="fixed")
    rows = plain.decoder.trunk.tensor(range(ROWS))
    fixed = compiled.decoder.start(compiled.encode(PROMPTS), NEW_TOKENS)
    compiled.decoder.trunk.layers.compile(fullgraph=True, dynamic=False)
    with converted_weights(plain.model, plain.hardware.precision, ROWS), fixed.fixed_shapes() as advance_all:
        shrinking = plain.decoder.start(plain.encode(PROMPTS), NEW_TOKENS)
        compare("A decoding step", partial(shrinking.advance, rows, rows), partial(advance_all, rows), turns=16)


def time_trunk() -> None:
    """The blocks share their kernels, which take any number of tokens. Attention, whose layout varies, is left out."""
    plain = load()
    compiled = load_to_compile()
    AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(AttentionInterface()[IMPLEMENTATION]))
    for block in blocks_of(compiled.model):
        block.compile(dynamic=True)
    responses = torch.randint(1000, (ROWS, NEW_TOKENS), generator=torch.Generator().manual_seed(0)).tolist()
    exchanges = list(map(Exchange, plain.encode(PROMPTS), map(tuple, responses)))

    def gradient(policy: Policy) -> None:
        policy.decoder.trunk.response_hidden(exchanges).sum().backward()
        policy.model.zero_grad()

    compare("The trunk, forward and backward", partial(gradient, plain), partial(gradient, compiled), turns=4)


if __name__ == "__main__":
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # it would otherwise go on uncompiled
    with TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # as on a first run
        time_decoding()
        time_trunk()
