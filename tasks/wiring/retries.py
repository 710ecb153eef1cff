"""Making a function into a Prefect task that survives passing faults and a lack of GPU memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from rlhf_core.distributed.devices import free_unused_memory
from rlhf_core.errors import PassingFault, RlhfError
from rlhf_core.runtime.console import say
from rlhf_pipeline.tasks.wiring.context import RoundContext

P = ParamSpec("P")
R = TypeVar("R")
HALVINGS = 3
SECONDS_BEFORE_RETRIES = [2.0, 15.0, 60.0]


def stage_task(function: Callable[P, R]) -> Task[P, R]:
    """The registry decides reuse, so Prefect's own cache stays off. A retry starts from the last checkpoint."""
    name = function.__name__.replace("_", "-")
    return task(
        name=name,
        task_run_name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(SECONDS_BEFORE_RETRIES),
        retry_delay_seconds=SECONDS_BEFORE_RETRIES,
        retry_condition_fn=_is_worth_retrying,
    )(_within_memory(function))


def _within_memory(function: Callable[..., R]) -> Callable[..., R]:
    """When a GPU runs out of memory, go on from the stage's checkpoint with passes of half the size.

    A stage that ends leaves none of its tensors in memory.
    """

    @wraps(function)
    def attempt(context: Any, *arguments: Any, **options: Any) -> R:
        for halvings_left in reversed(range(HALVINGS + 1)):
            try:
                result = function(context, *arguments, **options)
            except torch.OutOfMemoryError:
                if not halvings_left or not isinstance(context, RoundContext):
                    break
            else:
                free_unused_memory()
                return result
            free_unused_memory()  # outside the handler, whose traceback holds the models
            tokens = max(1, context.recipe.hardware.micro_batch_tokens // 2)
            rows = max(1, context.recipe.hardware.sampling_rows // 2)
            hardware = context.recipe.hardware.model_copy(update={"micro_batch_tokens": tokens, "sampling_rows": rows})
            context = replace(context, recipe=context.recipe.model_copy(update={"hardware": hardware}))
            say(f"  Out of memory. Trying passes of {tokens} tokens, and sampling {rows} answers at once.")
        raise RlhfError("The device is out of memory. `rlhf plan` shows what takes it, and what to change.")

    return attempt


def _is_worth_retrying(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    may_pass = isinstance(state.data, PassingFault)
    if may_pass and task_run.run_count <= len(SECONDS_BEFORE_RETRIES):
        say(f"  {state.data}. Trying again.")
    return may_pass
