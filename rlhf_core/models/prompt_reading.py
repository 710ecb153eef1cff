"""Reading a batch's prompts into the caches from which it is decoded. No shared token is read or held twice.

Shapes: N rows, d hidden size.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from rlhf_core.kernels.batch_cache import Cohort
from rlhf_core.kernels.histories import Histories, History, joined
from rlhf_core.kernels.kv_cache import KVCache
from rlhf_core.kernels.openings import Opening, find_openings
from rlhf_core.kernels.packing import SHARED_TOKEN_COST, Cost, Pack, Tokens, costs, pack, pack_unread
from rlhf_core.kernels.shared_cache import SharedCache, is_worth_sharing
from rlhf_core.models.trunk import Trunk


def read_prompts(
    trunk: Trunk, prompts: Sequence[Tokens], room: int, histories: Histories | None = None
) -> tuple[Cohort, Tensor]:
    """The rows' caches, with `room` for that many new tokens, and the hidden state [N, d] after each prompt."""
    shares = trunk.hardware.shares_prompts
    device = trunk.hardware.device
    history_of = histories.take(prompts) if histories else {}
    unread = [prompt for prompt in prompts if prompt not in history_of]
    opening_of = find_openings(unread) if shares and unread else dict.fromkeys(unread, ())
    opening_of |= {prompt: prompt[: history.start] for prompt, history in history_of.items()}
    distinct = sorted(set(prompts), key=lambda prompt: (opening_of[prompt], prompt))
    number_of = {prompt: number for number, prompt in enumerate(distinct)}
    prompt_of_row = [number_of[prompt] for prompt in prompts]
    ends = [len(prompt) for prompt in prompts]

    # After its opening, a prompt is held once for all its rows, or else at the start of each row's own cache.
    is_shared = shares and is_worth_sharing(prompts)
    held = distinct if is_shared else prompts
    lengths = [len(prompt) - len(opening_of[prompt]) for prompt in held]
    cache = KVCache(lengths, [len(prompt) for prompt in held], 0 if is_shared else room, device)
    shared = [SharedCache(cache, prompt_of_row)] if is_shared else []
    own = KVCache([0] * len(prompts), ends, room, device) if is_shared else cache

    openings = sorted(set(opening_of.values()))
    opening_lengths = [len(tokens) for tokens in openings]
    opening_cache = KVCache(opening_lengths, opening_lengths, 0, device)
    if any(openings):
        shared.append(SharedCache(opening_cache, [openings.index(opening_of[prompt]) for prompt in prompts]))

    hidden = []
    for tokens, group in groupby(distinct, key=opening_of.__getitem__):
        opening = _read_opening(trunk, tokens, opening_cache, openings.index(tokens)) if tokens else None
        hidden += _read_after(trunk, opening, list(group), cache, held, history_of)
    cohort = Cohort(own, shared, trunk.tensor(ends), prompts=shared[0] if is_shared else None)
    return cohort, torch.cat(hidden)[trunk.tensor(prompt_of_row)]


def _read_opening(trunk: Trunk, tokens: Tokens, cache: KVCache, row: int) -> Opening:
    """Read an opening into a row of the cache. The one that is returned is a view of that row."""
    cells = trunk.tensor(_cells([row], cache.column, np.arange(len(tokens))))
    trunk.read(pack([tokens], share=False), [0], store=partial(cache.store, cells))
    return Opening(tokens, cache.run(row))


def _read_after(
    trunk: Trunk,
    opening: Opening | None,
    prompts: Sequence[Tokens],
    cache: KVCache,
    held: Sequence[Tokens],
    history_of: Mapping[Tokens, History],
) -> list[Tensor]:
    """Read distinct prompts from where their opening or history ends. `held` has the prompt of each cached row."""
    rows_of: dict[Tokens, list[int]] = {}
    for row, prompt in enumerate(held):
        rows_of.setdefault(prompt, []).append(row)
    skipped = opening.tokens if opening else ()

    hidden = []
    for part, packed, before in _packs(trunk, opening, prompts, history_of):
        cells = [
            _cells(rows_of[prompt], cache.column, indices[len(skipped) :])
            for prompt, indices in zip(prompts[part], _indices_by_sequence(packed), strict=True)
        ]
        store = partial(cache.store, trunk.tensor(np.hstack(cells)))
        hidden.append(trunk.read(packed, [end - 1 for end in accumulate(packed.lengths)], before, store))
    return hidden


def _packs(
    trunk: Trunk, opening: Opening | None, prompts: Sequence[Tokens], history_of: Mapping[Tokens, History]
) -> Iterator[tuple[slice, Pack, Opening | None]]:
    """Yield each micro-batch of the prompts, its pack, and the keys and values of what that leaves out."""
    skipped = opening.tokens if opening else ()
    shares = trunk.hardware.shares_prompts
    read = [len(history_of[prompt].tokens) if prompt in history_of else len(skipped) for prompt in prompts]
    if history_of:
        works = [len(prompt) - (1 - SHARED_TOKEN_COST) * length for prompt, length in zip(prompts, read, strict=True)]
        prompt_costs = [Cost(work, work) for work in works]
    else:
        prompt_costs = costs([[prompt] for prompt in prompts], share=shares, after=skipped)
    for part in trunk.hardware.micro_batches(prompt_costs):
        histories = [history_of[prompt] for prompt in prompts[part] if prompt in history_of]
        if histories:
            yield part, pack_unread(prompts[part], read[part], len(skipped)), joined(opening, histories)
        else:
            yield part, pack(prompts[part], share=shares, after=skipped), opening


def _indices_by_sequence(packed: Pack) -> list[np.ndarray]:
    return np.split(packed.token_indices, list(accumulate(packed.lengths))[:-1])


def _cells(rows: Sequence[int], end: int, indices: np.ndarray) -> np.ndarray:
    """The cells, as `KVCache.store` takes them, that put these tokens of a pack before column `end` of each row."""
    columns = np.arange(end - len(indices), end)
    return np.stack(np.broadcast_arrays(np.array(rows)[:, None], columns, indices)).reshape(3, -1)
