"""Finding a transformer's stack of blocks, and gradient checkpointing over it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlhf_core.kernels.forwards import forward_replaced


def is_wrapper(config: Any) -> bool:
    """Whether a model holds its text model beside others, such as a vision tower."""
    return config.get_text_config() is not config and not config.is_encoder_decoder


def text_layers(model: Any) -> Any:
    """The part of a transformers model that turns tokens into hidden states: all but its head and other modalities."""
    return model.base_model.get_decoder() if is_wrapper(model.config) else model.base_model


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """The text model's blocks. Architectures name them differently, so this takes the largest `ModuleList`."""
    module_lists = [module for module in text_layers(model).modules() if isinstance(module, nn.ModuleList)]
    return max(module_lists, key=count_parameters)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@contextmanager
def outputs_of_blocks(model: nn.Module) -> Iterator[list[Tensor]]:
    """A list that gets the hidden states of each block as it runs.

    transformers' own `output_hidden_states` gives nothing once FSDP2 has renamed the model's class.
    """
    outputs: list[Tensor] = []

    def keep(block: nn.Module, inputs: Any, output: Any) -> None:
        outputs.append(output if isinstance(output, Tensor) else output[0])

    with ExitStack() as stack:
        for block in blocks_of(model):
            stack.enter_context(block.register_forward_hook(keep))
        yield outputs


@contextmanager
def recomputing(model: nn.Module, autocast: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Gradient checkpointing: blocks that run in this context keep only their input for the backward pass.

    The backward pass runs each block a second time, inside `autocast()`. The last block is left out, since its
    activations are needed at once. transformers' own checkpointing needs training mode, which would turn dropout on.
    """

    def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        return nullcontext(), autocast()  # for the first run, and for the second

    with ExitStack() as stack:
        for block in list(blocks_of(model))[:-1]:
            checkpointed = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
            stack.enter_context(forward_replaced(block, checkpointed))
        yield
