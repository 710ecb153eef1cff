"""How long a recipe's stages will take, from a few timed passes through models of the same shapes.

The models are built from their configurations with random weights, so nothing is downloaded. A large one is built with
fewer layers, and its times are scaled up.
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
from rlhf_core.errors import RlhfError
from rlhf_core.generation.sampler import sample
from rlhf_core.models.adapters import add_adapters
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.loading import quietly
from rlhf_core.models.settings import Lora
from rlhf_core.models.source import REMOTE_CODE
from rlhf_core.models.trunk import Episode
from rlhf_core.policy.likelihood import accumulate_likelihood
from rlhf_core.policy.objective import freeze_first_layers
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.sizing import TRAINED, Shape

MOST_BLOCK_PARAMETERS = 120e6
MOST_PARAMETERS_WITHOUT_A_GPU = 450e6
TOKENS_IN_A_ROW = 48
DECODED_TOKENS = 4


@dataclass(frozen=True)
class Speed:
    """Seconds that one model takes."""

    read: float  # a token, without gradients
    train: float  # a token, forwards and backwards
    update: float  # a step of the optimiser
    write: float = 0.0  # a sampled token, in a batch


def time_policy(folder: Path, shape: Shape, settings: OptimizeSettings, hardware: Hardware) -> Speed:
    model, layers = _stand_in(hf.AutoModelForCausalLM, folder, shape, hardware)
    hardware.place(model, trainable=settings.lora is None)
    decoder = Decoder(model, hardware)
    if settings.lora:
        add_adapters(model, settings.lora, seed=0)
    if settings.frozen_layers is not None:
        freeze_first_layers(model, settings.frozen_layers * layers // shape.layers)
    optimiser = Optimiser("policy", model.parameters(), hardware, learning_rate=1e-9)

    rows = _random_rows(shape, hardware).tolist()
    episodes = [Episode(tuple(row[: len(row) // 4]), tuple(row[len(row) // 4 :])) for row in rows]
    tokens = sum(map(len, rows))
    prompts = [episodes[0].prompt] * min(settings.batch_size, hardware.settings.sampling_rows)

    def write(new_tokens: int) -> float:
        return _seconds(lambda: sample(decoder, prompts, range(len(prompts)), new_tokens, stop_tokens=[]))

    write(2)  # a first call sets libraries up
    writing = max(0.0, write(2 + DECODED_TOKENS) - write(2)) / (DECODED_TOKENS * len(prompts))
    reading = _seconds(lambda: decoder.log_probs(episodes)) / tokens
    training, updating = _time_training(lambda: accumulate_likelihood(decoder, optimiser, episodes), optimiser)

    output_layer = shape.width * shape.vocabulary
    scale = (shape.in_blocks + output_layer) / (shape.in_blocks * layers / shape.layers + output_layer)
    return Speed(scale * reading, scale * training / tokens, scale * updating, scale * writing)


def time_classifier(
    folder: Path, shape: Shape, hardware: Hardware, *, trained: bool, lora: Lora | None = None
) -> Speed:
    """A reward model or a judge. Training is timed only if it is `trained`."""
    model, layers = _stand_in(hf.AutoModelForSequenceClassification, folder, shape, hardware)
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
def _stand_in(kind: Any, folder: Path, shape: Shape, hardware: Hardware) -> tuple[Any, int]:
    """A model of the same width with random weights, and its number of layers."""
    config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=REMOTE_CODE.get())
    layers = min(shape.layers, max(1, int(shape.layers * MOST_BLOCK_PARAMETERS / shape.in_blocks)))
    parameters = shape.parameters - shape.in_blocks * (1 - layers / shape.layers)
    affordable = min(MOST_PARAMETERS_WITHOUT_A_GPU, psutil.virtual_memory().available / 2 / TRAINED)
    if not hardware.gpu and parameters > affordable:
        raise RlhfError("a model is too large for a short probe on this machine")
    if layers < shape.layers:
        text = config.get_text_config()
        text.num_hidden_layers = layers
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:layers]
    with torch.random.fork_rng(devices=[]), hardware.device:
        return kind.from_config(config, dtype=torch.float32, trust_remote_code=REMOTE_CODE.get()), layers


def _random_rows(shape: Shape, hardware: Hardware) -> torch.Tensor:
    """Token ids [rows, tokens]. A GPU shows its speed only on a full pass."""
    rows = max(1, hardware.settings.micro_batch_tokens // TOKENS_IN_A_ROW) if hardware.gpu else 8
    size = (rows, min(TOKENS_IN_A_ROW, shape.context))
    return torch.randint(shape.vocabulary, size, generator=torch.Generator().manual_seed(0))


def _time_training(add_gradients: Callable[[], object], optimiser: Optimiser) -> tuple[float, float]:
    """Seconds for the gradients and for the step. The first of each allocates memory, so the second is timed."""
    add_gradients()
    optimiser.step()
    return _seconds(add_gradients), _seconds(optimiser.step)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start
