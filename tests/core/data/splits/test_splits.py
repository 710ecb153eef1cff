import random
from collections import Counter

import pytest

from rlhf_core.data.parquet import read_split, write_split
from rlhf_core.data.records import Message, PromptRow
from rlhf_core.data.settings import SplitSettings
from rlhf_core.data.splits.sides import Split, extend_split, held_back
from rlhf_core.labelling.collection import divide_prompts, prompts_to_collect

LONG = "please write me a short and friendly note to my neighbour about the noise from their garden last night"


def rows(count, start=0):
    return [PromptRow(f"question {number}", {"source": number % 25}) for number in range(start, start + count)]


def split_of(pool, earlier=None, seed=0, **settings):
    return extend_split(earlier or Split(), pool, [], SplitSettings(**settings), seed)


def sides(split):
    return {row.prompt: row.side for row in split.prompts}


def test_shares_follow_the_settings_and_the_seed_but_not_the_order():
    pool = rows(200)
    split = split_of(pool)
    assert Counter(sides(split).values()) == {"train": 130, "heldout": 20, "validation": 20, "test": 30}
    assert sides(split_of(random.Random(0).sample(pool, 200))) == sides(split)
    assert sides(split_of(pool, seed=1)) != sides(split)


def test_a_prompt_keeps_its_side_through_storage_new_data_and_new_shares(tmp_path):
    write_split(tmp_path / "split.parquet", first := split_of(rows(100)))
    second = split_of(rows(300, 50), read_split(tmp_path / "split.parquet"), seed=7, test=0.5)
    assert sides(first).items() <= sides(second).items()
    assert len(second.prompts) == 350


@pytest.mark.parametrize("seed", range(5))
def test_a_family_stays_on_one_side(seed):
    follow_up = (Message("user", LONG), Message("assistant", "No."), Message("user", "Why not?"))
    family = [LONG, LONG.upper() + "!", LONG + " thanks", (Message("user", LONG),), follow_up]
    split = split_of([*rows(30), *map(PromptRow, family)], seed=seed)
    assert len({(split[prompt].side, split[prompt].family) for prompt in family}) == 1


def test_a_named_column_groups_and_a_bridge_is_set_aside():
    split = split_of(rows(100), by="source")
    assert len({(row.extra["source"], row.side) for row in split.prompts}) == 25
    train, test = split.pool("train")[0], split.pool("test")[0]
    bridge = PromptRow(train.prompt.upper(), test.extra)
    assert split_of([*rows(100), bridge], split, by="source")[bridge.prompt].side == "aside"


def test_collection_never_touches_gold_prompts_and_moves_on_each_round():
    split = split_of(rows(200))
    assert divide_prompts(split, 60) == {"train": 52, "heldout": 8}
    assert len({row.prompt for number in (1, 2) for row in prompts_to_collect(split, "train", 52, number, 0)}) == 104


def test_other_spellings_of_a_test_prompt_are_held_back():
    split = split_of(rows(100))
    train, test = split.pool("train")[0].prompt, split.pool("test")[0].prompt
    texts = [train, LONG, test, test.upper(), (Message("user", test), Message("assistant", "Yes."))]
    assert held_back(split, list(map(PromptRow, texts)), 0.8) == [False, False, True, True, True]


def test_rows_that_share_a_prompt_all_stay_on_its_side_also_when_they_come_later():
    tasks = [PromptRow(f"question {number}", {"task": task}) for number in range(40) for task in range(10)]
    first = split_of(tasks[::10])
    second = split_of([*tasks, tasks[0]], first)
    assert len(second.prompts) == 400
    assert {(row.prompt, row.side) for row in second.prompts} == set(sides(first).items())
