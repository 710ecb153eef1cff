"""Thumbs, edits, votes in a file of their own, and the limits on a source."""

import gzip
import json
import random

import pytest

from rlhf_core.data import rows as rows_module
from rlhf_core.data.demonstrations import read_demonstrations
from rlhf_core.data.description import describe
from rlhf_core.data.in_memory import preferences_from, ratings_frame
from rlhf_core.data.parquet import read_comparisons, write_comparisons
from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.settings import PromptSettings
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rewards.outcomes import scored_pairs
from tests.core.data.reading import read, read_rows, verdicts


def thumbs(up, down, column="label"):
    answers = [("Q", "x", up), ("Q", "y", down), ("R", "z", up)]
    return [{"prompt": prompt, "completion": text, column: value} for prompt, text, value in answers]


def ratings(comparisons):
    return sorted((one.texts[0], one.share_good) for one in comparisons if one.share_good is not None)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("column", ["label", "rating", "feedback", "thumbs"])
@pytest.mark.parametrize(
    ("up", "down"), [(True, False), (1, 0), (1, -1), ("up", "down"), ("Thumbs Up", "thumbs_down"), ("👍🏽", "👎")]
)
def test_thumbs_are_ratings_and_also_give_pairs(tmp_path, column, up, down):
    comparisons = read_rows(tmp_path, *thumbs(up, down, column)).records
    assert (ratings(comparisons), verdicts(comparisons)) == ([("x", 1), ("y", 0), ("z", 1)], ["x>y"])
    assert (describe(comparisons).ratings, describe(comparisons).pairs) == (3, 1)


def test_ratings_come_back_from_storage_and_from_a_dataframe(tmp_path):
    comparisons = read_rows(tmp_path, *thumbs(True, False)).records
    write_comparisons(tmp_path / "stored.parquet", comparisons)
    assert read_comparisons(tmp_path / "stored.parquet") == comparisons
    assert ratings(preferences_from(ratings_frame(comparisons)).records) == ratings(comparisons)


def test_an_edit_is_a_pair_and_a_demonstration(tmp_path):
    rows = [{"question": "Q", "response": "teh", "edited_response": "the"}]
    assert verdicts(read_rows(tmp_path, *rows).records) == ["the>teh"]
    (learned,) = read_demonstrations(PromptSettings(source=write(tmp_path / "edits.jsonl", rows))).records
    assert (learned.prompt, learned.response) == ("Q", "the")


def test_demonstrations_take_columns_and_refuse_an_answer_as_the_prompt(tmp_path):
    source = write(
        tmp_path / "log.jsonl", [{"asked": "Q", "context": "C", "response": "teh", "edited_response": "the"}]
    )
    (learned,) = read_demonstrations(PromptSettings(source=source, columns={"prompt": "asked"})).records
    assert (learned.prompt.split(), learned.response) == (["Q", "C"], "the")
    source = write(tmp_path / "log.jsonl", [{"prompt": "Q", "response": "teh", "edited_response": "the"}])
    with pytest.raises(InputError, match="edited_response"):
        read_demonstrations(PromptSettings(source=source, column="edited_response"))


def test_votes_are_joined_to_their_answers_by_id(tmp_path):
    log = [{"trace_id": n, "prompt": "Q", "response": text} for n, text in enumerate("xyz")]
    (tmp_path / "votes.csv").write_text("trace_id,thumbs\n1,down\n0,up\n9,up\n")
    reading = read(tmp_path / "votes.csv", answers=write(tmp_path / "log.jsonl", log))
    assert (ratings(reading.records), len(reading.skipped)) == ([("x", 1), ("y", 0)], 1)


@pytest.mark.parametrize("ids", ["id,message_id", "user_id,message_id"])
def test_an_id_that_may_mean_something_else_is_not_joined_by(tmp_path, ids):
    log = write(tmp_path / "log.jsonl", [{"id": n, "user_id": n, "prompt": "Q", "response": f"a{n}"} for n in (1, 2)])
    (tmp_path / "votes.csv").write_text(f"{ids},thumbs\n1,2,up\n")
    with pytest.raises(InputError, match="--join"):
        read(tmp_path / "votes.csv", answers=log)
    assert ratings(read(tmp_path / "votes.csv", answers=log, join="message_id=id").records) == [("a2", 1)]


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("feedback", ("1", "-1", "0")),
        ("thumbs_up,thumbs_down", ("1,0", ",1", "0,0")),
        ("edited_response,was_helpful", ("N/A,yes", "N/A,no", "N/A,")),
    ],
)
def test_no_vote_is_not_a_bad_one(tmp_path, columns, cells):
    rows = [f"Q{answer},{answer},{cell}" for answer, cell in zip("xyz", cells, strict=True)]
    (tmp_path / "votes.csv").write_text("\n".join([f"User Query,Bot Response,{columns}", *rows]))
    reading = read(tmp_path / "votes.csv")
    assert (ratings(reading.records), len(reading.skipped)) == ([("x", 1), ("y", 0)], 1)


def test_a_folder_names_what_it_skips_and_its_readme_is_no_prompt(tmp_path):
    (tmp_path / "prompts.txt").write_text("One?\n")
    for name in ("README.txt", "old.xls", "sheet.ods", "more.zip"):
        (tmp_path / name).write_text("Not a prompt.\n")
    (tmp_path / "gone.jsonl").symlink_to(tmp_path / "nowhere")
    reading = read_prompts(PromptSettings(source=str(tmp_path)))
    assert [row.prompt for row in reading.records] == ["One?"]
    remarks = " ".join(reading.remarks())
    assert all(name in remarks for name in ("README.txt", "old.xls", "sheet.ods", "more.zip", "gone.jsonl"))


def test_a_file_that_unpacks_without_end_is_refused(tmp_path):
    (tmp_path / "votes.jsonl.gz").write_bytes(gzip.compress(b" " * 2**24) * 64)
    with pytest.raises(InputError, match="unpacks"):
        read(tmp_path / "votes.jsonl.gz")


def test_too_many_skipped_rows_end_the_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(rows_module, "MAX_SKIPPED_ROWS", 5)
    with pytest.raises(InputError, match="5"):
        read_rows(tmp_path, {"prompt": "Q", "chosen": "x", "rejected": "y"}, *[{"prompt": "Q"}] * 9)


def test_accuracy_on_ratings_is_the_auc_even_if_answers_repeat(tmp_path):
    draw = random.Random(0)
    levels = [draw.randrange(6) for _ in range(2000)]
    is_good = [draw.random() < 0.2 + level / 8 for level in levels]
    rows = [{"prompt": f"Q{n}", "response": f"a{levels[n]}", "thumb": is_good[n]} for n in range(2000)]
    pairs = scored_pairs(read_rows(tmp_path, *rows).records, [[level] for level in levels], range(2000))
    good = [level for level, verdict in zip(levels, is_good, strict=True) if verdict]
    bad = [level for level, verdict in zip(levels, is_good, strict=True) if not verdict]
    wins = sum(winner > loser for winner in good for loser in bad) / (len(good) * len(bad))
    assert sum(pair.outcome().correct for pair in pairs) / len(pairs) == pytest.approx(wins, abs=0.03)
