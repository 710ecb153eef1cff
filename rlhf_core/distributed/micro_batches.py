"""Dividing a batch among the processes, and each process's share into micro-batches that fit a token budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlhf_core.distributed.group import Group
from rlhf_core.kernels.packing import Cost


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass: a micro-batch, and the factor for its loss."""

    rows: slice
    weight: float = 1.0  # 0 for a pass that is made only to keep step with the other processes


def split_by_budget(costs: Sequence[Cost], budget: int, within: slice = slice(None)) -> Iterator[slice]:
    """Divide the items `within` into runs of consecutive ones: as many as fit `budget` tokens, and at least one."""
    start, stop, _ = within.indices(len(costs))
    used = 0.0
    for index in range(start, stop):
        cost = costs[index]
        if used and used + cost.following > budget:
            yield slice(start, index)
            start = index
            used = 0.0
        used += cost.following if used else cost.alone
    if used:
        yield slice(start, stop)


def plan_passes(costs: Sequence[Cost], budget: int, group: Group, *, sharded: bool) -> list[Pass]:
    """The passes that this process makes over its share of a batch.

    Sharded weights are gathered from all processes in every pass, so all must then make the same number. A process
    with fewer fills up with passes of weight 0 over the cheapest item.
    """
    shares = group.shares([cost.following for cost in costs])
    micro_batches_by_rank = [list(split_by_budget(costs, budget, share)) for share in shares]
    passes = [Pass(rows) for rows in micro_batches_by_rank[group.rank]]
    if sharded and costs:
        cheapest = min(range(len(costs)), key=lambda index: costs[index].alone)
        most_passes = max(map(len, micro_batches_by_rank))
        while len(passes) < most_passes:
            passes.append(Pass(slice(cheapest, cheapest + 1), weight=0.0))
    return passes
