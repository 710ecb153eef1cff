"""Measuring a model's speed on this machine, by a few timed passes through a stand-in of the same shape.

Stand-ins are built from the models' configurations with random weights, so nothing is downloaded. A large one is built
with fewer layers, and its times are scaled up.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers as hf

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.distributed.settings import REMOTE_CODE
from rlhf_core.errors import RlhfError
from rlhf_core.generation.drawing import FEWEST_STEPS_FOR_A_GRAPH
from rlhf_core.generation.sampler import sample
from rlhf_core.models.adapters import add_adapters
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import Lora
from rlhf_core.models.storage.classes import ClassChoice, classifier_class, policy_class
from rlhf_core.models.storage.loading import quietly
from rlhf_core.planning.sizing.memory import TRAINED_BYTES
from rlhf_core.planning.sizing.shapes import Shape
from rlhf_core.policy.likelihood import accumulate_likelihood
from rlhf_core.policy.objective import freeze_first_layers
from rlhf_core.policy.settings import OptimizeSettings

MOST_BLOCK_PARAMETERS = 120e6  # a stand-in gets only as many layers as fit in this
MOST_PARAMETERS_WITHOUT_A_GPU = 450e6
TOKENS_IN_A_ROW = 48
DECODED_TOKENS = (2, 6)
GPU_DECODED_TOKENS = (FEWEST_STEPS_FOR_A_GRAPH + 1, 64)
ROWS_ON_A_CPU = 8


@dataclass(frozen=True)
class Speed:
    """The seconds that one model takes for each kind of work."""

    read: float  # a token, without gradients
    train: float  # a token, forwards and backwards
    update: float  # a step of the optimiser
    write: float = 0.0  # a sampled token, in a batch


def time_policy(folder: Path, shape: Shape, settings: OptimizeSettings, hardware: Hardware) -> Speed:
    """Time the policy whose configuration is in `folder`, set up for training as `settings` ask."""
    model, layers = _stand_in(policy_class, folder, shape, hardware)
    hardware.place(model, trainable=settings.lora is None)
    decoder = Decoder(model, hardware)
    if settings.lora:
        add_adapters(model, settings.lora, seed=0)
    if settings.frozen_layers is not None:
        freeze_first_layers(model, settings.frozen_layers * layers // shape.layers)
    optimiser = Optimiser("policy", model.parameters(), hardware, learning_rate=1e-9)

    rows = _random_rows(shape, hardware).tolist()
    prompt_length = len(rows[0]) // 4
    exchanges = [Exchange(tuple(row[:prompt_length]), tuple(row[prompt_length:])) for row in rows]
    tokens = sum(map(len, rows))
    prompts = [exchanges[0].prompt] * min(settings.batch_size, hardware.settings.sampling_rows)

    def seconds_to_sample(new_tokens: int) -> float:
        return _seconds(lambda: sample(decoder, prompts, range(len(prompts)), new_tokens, stop_tokens=[]))

    # The difference between two lengths leaves out the reading of the prompts and, as both need one, a graph's capture.
    fewer, more = GPU_DECODED_TOKENS if hardware.gpu else DECODED_TOKENS
    more = min(more, shape.context - prompt_length)
    seconds_to_sample(fewer)  # a first call sets libraries up
    writing = max(0.0, seconds_to_sample(more) - seconds_to_sample(fewer)) / ((more - fewer) * len(prompts))
    if hardware.gpu:
        decoder.log_probs(exchanges)  # a first call loads its kernels
    reading = _seconds(lambda: decoder.log_probs(exchanges)) / tokens
    training, updating = _time_training(lambda: accumulate_likelihood(decoder, optimiser, exchanges), optimiser)

    # Time goes with the parameters that multiply each token: those of the blocks and of the output layer.
    output_layer = shape.width * shape.vocabulary
    in_stand_in = shape.in_blocks * layers / shape.layers + output_layer
    scale = (shape.in_blocks + output_layer) / in_stand_in
    return Speed(scale * reading, scale * training / tokens, scale * updating, scale * writing)


def time_classifier(
    folder: Path, shape: Shape, hardware: Hardware, *, trained: bool, lora: Lora | None = None
) -> Speed:
    """Time the reward model or judge whose configuration is in `folder`. Training is timed only if `trained`."""
    model, layers = _stand_in(classifier_class, folder, shape, hardware)
    hardware.place(model, trainable=trained and lora is None)
    if lora:
        add_adapters(model, lora, seed=0)
    rows = _random_rows(shape, hardware).to(hardware.device)
    scale = shape.layers / layers

    def forward() -> torch.Tensor:
        with hardware.running(model):
            return model.base_model(input_ids=rows, attention_mask=torch.ones_like(rows)).last_hidden_state.mean()

    with torch.no_grad():
        forward()
        reading = _seconds(forward) / rows.numel()
    if not trained:
        return Speed(scale * reading, 0.0, 0.0)
    optimiser = Optimiser("reward model", model.parameters(), hardware, learning_rate=1e-9)
    training, updating = _time_training(lambda: optimiser.backward(forward()), optimiser)
    return Speed(scale * reading, scale * training / rows.numel(), scale * updating)


@quietly()
def _stand_in(choose_class: ClassChoice, folder: Path, shape: Shape, hardware: Hardware) -> tuple[Any, int]:
    """Build a text model of the same width with random weights. Returns it and its number of layers."""
    config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=REMOTE_CODE.get()).get_text_config()
    layers_that_fit = int(shape.layers * MOST_BLOCK_PARAMETERS / shape.in_blocks)
    layers = min(shape.layers, max(1, layers_that_fit))
    parameters = shape.parameters - shape.in_blocks * (1 - layers / shape.layers)
    affordable = min(MOST_PARAMETERS_WITHOUT_A_GPU, psutil.virtual_memory().available / 2 / TRAINED_BYTES)
    if not hardware.gpu and parameters > affordable:
        raise RlhfError("a model is too large for a short probe on this machine")
    if layers < shape.layers:
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    with torch.random.fork_rng(devices=[]), hardware.device:
        model = choose_class(config).from_config(config, dtype=torch.float32, trust_remote_code=REMOTE_CODE.get())
    return model, layers


def _random_rows(shape: Shape, hardware: Hardware) -> torch.Tensor:
    """Random token ids, [rows, tokens]. A GPU shows its speed only on a full micro-batch, so it gets one."""
    rows = max(1, hardware.settings.micro_batch_tokens // TOKENS_IN_A_ROW) if hardware.gpu else ROWS_ON_A_CPU
    size = (rows, min(TOKENS_IN_A_ROW, shape.context))
    return torch.randint(shape.vocabulary, size, generator=torch.Generator().manual_seed(0))


def _time_training(add_gradients: Callable[[], object], optimiser: Optimiser) -> tuple[float, float]:
    """Seconds for the gradients and for the step. The first of each allocates memory, so the second is timed."""
    add_gradients()
    optimiser.step()
    gradient_seconds = _seconds(add_gradients)
    step_seconds = _seconds(optimiser.step)
    return gradient_seconds, step_seconds


def _seconds(work: Callable[[], object]) -> float:
    """The seconds that `work` takes, including what it has queued on an accelerator."""
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start
