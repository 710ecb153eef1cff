"""The memory that a machine with GPUs needs of its own, in each stage."""

from rlhf_core.planning.sizing.disk import stored_size, trained_parameters
from rlhf_core.planning.sizing.memory import Sizer, Sizes

PROCESS_BYTES = 3e9  # Python, torch and CUDA's libraries, in each process
MOMENT_BYTES = 8  # Adam's two, in fp32


def host_memory(sizer: Sizer, stages: dict[str, Sizes]) -> dict[str, float]:
    """The bytes that the first host needs in each stage. Models' files are mapped, and so are not counted."""
    recipe = sizer.recipe
    hardware = recipe.hardware
    if not sizer.machine.gpu:
        return {stage: hardware.processes * sum(sizes.values()) for stage, sizes in stages.items()}

    models = sizer.models
    trained = {
        "sft": (models.policy, recipe.sft.lora if recipe.sft else None),
        "train-reward": (models.reward_base, recipe.reward.lora),
        "optimize": (models.policy, recipe.optimize.lora),
    }
    processes = hardware.processes + (hardware.world_size > 1)
    needed = {}
    for stage in stages:
        shape, lora = trained.get(stage, (models.policy, None))
        # A whole model is put together here to be saved, or to have its adapter merged in.
        held = stored_size(recipe, shape, lora=None)
        if stage in trained and not hardware.shards:  # on resuming, each process reads Adam's state through the host
            held = max(held, hardware.processes * MOMENT_BYTES * trained_parameters(shape, lora))
        if sizer.offloads:
            held += hardware.processes * sum(sizer.frozen_in_training().values()) + 2 * sizer.frozen(models.policy)
        needed[stage] = processes * PROCESS_BYTES + held
    return needed
