"""Rough speeds for a GPU that is only described, from a model's size and the rates of a typical card."""

from dataclasses import dataclass

from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.planning.sizing.machine import Machine
from rlhf_core.planning.sizing.shapes import Shape
from rlhf_core.planning.timing import Speed

LARGE_CARD = 80e9  # bytes. One with less is taken to be slower
FP32_SLOWDOWN = 12  # of products, which then do without the tensor cores
ADAM_BYTES = 32  # that a step reads and writes for each weight
SECONDS_FOR_A_LAYER = 100e-6  # of a decoding step's small kernels


@dataclass(frozen=True)
class Card:
    """The rates that whole passes reach, which are well under those of its data sheet."""

    name: str
    operations: float  # a second, in bf16
    bandwidth: float  # bytes a second


H100 = Card("an H100", 300e12, 2000e9)
RTX_4090 = Card("an RTX 4090", 70e12, 700e9)


def card_like(machine: Machine) -> Card:
    return H100 if machine.memory >= LARGE_CARD else RTX_4090


def rough_speed(shape: Shape, machine: Machine, settings: HardwareSettings, *, rows: int = 1, lora: bool) -> Speed:
    """A model's speed in one process. It samples that many `rows` at once."""
    card = card_like(machine)
    rate = card.operations / (FP32_SLOWDOWN if machine.compute_bytes == 4 else 1)
    weights = shape.in_blocks + shape.width * shape.vocabulary
    read = 2 * weights / rate
    # LoRA skips the weights' gradients, and spends about as long on its adapters.
    passes = 4 if settings.gradient_checkpointing else 3
    update = 0.0 if lora else ADAM_BYTES * shape.parameters / card.bandwidth
    step = machine.compute_bytes * weights / card.bandwidth + SECONDS_FOR_A_LAYER * shape.layers
    return Speed(read, passes * read, update / (settings.world_size if settings.shards else 1), step / rows + read)
