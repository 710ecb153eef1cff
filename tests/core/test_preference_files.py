import json

import pytest

from rlhf_core.data.parquet import read_comparisons, write_comparisons
from rlhf_core.data.preferences import count_preferences, merge, read_preferences
from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.records import Comparison, Message, Response, Vote
from rlhf_core.data.settings import PromptSettings
from rlhf_core.errors import InputError

USER = {"role": "user", "content": "Hi"}
YES, NO = ({"role": "assistant", "content": text} for text in ("Yes", "No"))


def read(tmp_path, *rows):
    (path := tmp_path / "rows.jsonl").write_text("\n".join(r if isinstance(r, str) else json.dumps(r) for r in rows))
    return read_preferences(path)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [USER], "chosen": "Yes", "rejected": "No"},
        {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
        {"prompt": "Hi", "chosen": [USER, YES], "rejected": [USER, NO]},
        {"chosen": [USER, YES], "rejected": [USER, NO]},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
    ],
)
def test_chosen_and_rejected_layouts_agree(tmp_path, row):
    (comparison,) = read(tmp_path, row | {"topic": "x"}).records
    assert (comparison.prompt, comparison.texts) == ((Message("user", "Hi"),), ("Yes", "No"))
    assert (comparison.votes[0].ranks, comparison.extra) == ((0, 1), {"topic": "x"})


def test_bad_rows_are_counted_by_line(tmp_path):
    good = {"prompt": "p", "chosen": "a", "rejected": "b"}
    reading = read(tmp_path, good, "{broken", "", good | {"rejected": None}, good | {"rejected": "a"})
    assert (len(reading.records), [row.place for row in reading.skipped]) == (1, ["line 2", "line 4", "line 5"])


def test_a_file_with_no_usable_row_says_why(tmp_path):
    with pytest.raises(InputError, match=r"no usable rows.*line 1.*good, bad"):
        read(tmp_path, {"good": "a", "bad": "b"})


def test_storage_keeps_every_field(tmp_path):
    votes = (Vote((0, 1, 1), "person", "p7", 2.0, "safety", "=why"), Vote((2, 1, 0), "model", "judge"))
    responses = (Response("", "a/policy:1"), Response("None"), Response("007\r\n"))
    comparisons = [Comparison(p, responses, votes, {"n": [1, None]}) for p in ("text", (Message("user", "你好"),))]
    write_comparisons(tmp_path / "c.parquet", comparisons)
    assert read_comparisons(tmp_path / "c.parquet") == comparisons


def test_reading_a_grown_file_again_adds_only_its_new_rows(tmp_path):
    a, b = ({"prompt": prompt, "chosen": "x", "rejected": "y"} for prompt in "ab")
    merged = merge([read(tmp_path, a, a).records, read(tmp_path, a, a, b).records])
    assert count_preferences(merged).votes == 3


def test_prompts_from_a_hub_data_set(tmp_path, monkeypatch):
    """`datasets` loads a folder of this name exactly as it would the Hub's repository."""
    (folder := tmp_path / "someone" / "questions").mkdir(parents=True)
    (folder / "train.jsonl").write_text('{"ask": "Why?", "answer": "4"}\n')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (row,) = read_prompts(PromptSettings(source="someone/questions", column="ask")).records
    assert (row.prompt, row.extra) == ("Why?", {"answer": "4"})


def test_hh_helpful(reference_data):
    reading = read_preferences(reference_data / "hh_helpful/pairs.jsonl")
    counts = count_preferences(reading.records)
    assert (counts.pairs, len(reading.skipped), round(counts.longer_wins, 2)) == (1985, 2, 0.60)
