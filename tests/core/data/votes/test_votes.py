"""Merging, describing, storing and exporting."""

import csv
import json

import pytest

from rlhf_core.data.description import Annotator, describe
from rlhf_core.data.export import export_comparisons
from rlhf_core.data.parquet import read_comparisons, write_comparisons
from rlhf_core.data.records import Comparison, Message, Response, Vote
from tests.core.data.reading import read, read_rows, verdicts

CHAT = (Message("user", "你好"),)


def vote(a, b, winner, annotator, **more):
    return {"prompt": "p", "response_a": a, "response_b": b, "winner": winner, "annotator": annotator, **more}


def test_votes_on_the_same_answers_merge_and_are_described(tmp_path):
    rows = [
        vote("long", "x", "a", "r1", id=1),
        vote("x", "long", "b", "r2", id=2),
        vote("x", "long", "a", "r3"),
        vote("long", "x", "tie", "r4"),
        vote("long", "x", "a", "r1"),
        vote("same", "same", "tie", "r1"),
    ]
    records = read_rows(tmp_path, *rows).records
    found = describe(records)
    assert (records[0].extra, records[0].votes[1].extra) == ({"id": 1}, {"id": 2})
    assert (found.comparisons, found.votes, found.pairs, found.ties) == (2, 6, 4, 2)
    assert (found.longer_wins, found.first_wins) == (0.75, 0.75)
    assert (found.identical, found.duplicates, found.contradictions) == (1, 1, 1)
    # r1's two votes each agree with r2's; r3's meets those three and agrees with none; r4's tie meets four.
    assert (found.agreement, found.agreement_with_ties) == pytest.approx((2 / 5, 2 / 9))
    assert (found.annotators["r1"], found.annotators["r3"]) == (Annotator(3, 0.5), Annotator(1, 0.0))


def test_storage_keeps_every_field(tmp_path):
    votes = (
        Vote((0, 1, 1), "person", "p7", 2.0, "safety", "=why", (2, 0, 1), "a.csv", {"id": 3}),
        Vote((None, 1, 0), "model"),
    )
    responses = (Response("", "a/policy:1"), Response("None", None, CHAT), Response("007\r\n"))
    comparisons = [Comparison(prompt, responses, votes, {"n": [1, None]}) for prompt in ("text", CHAT)]
    write_comparisons(tmp_path / "c.parquet", comparisons)
    assert repr(read_comparisons(tmp_path / "c.parquet")) == repr(comparisons)


RISKY = ["=cmd|' /C calc'!A0", "+1", "- a list", "@me", "\t=1", " =1", "'=quoted", "007"]
STORED = [
    Comparison("=A1", tuple(map(Response, RISKY)), (Vote(tuple(range(8)), "model", "@judge", reason="=why"),)),
    Comparison(CHAT, (Response("a"), Response("b")), (Vote((0, 1)), Vote((1, 0)), Vote((0, 0)))),
]


def test_in_csv_no_text_is_a_formula_and_all_comes_back(tmp_path):
    export_comparisons(STORED, path := tmp_path / "out.csv", "csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.lstrip()[:1] in tuple("=+-@")]
    back = read(path).records
    assert verdicts(back) == verdicts(STORED)
    assert {c.prompt for c in back} == {"=A1", CHAT}
    assert (back[0].votes[0].voter, back[0].votes[0].voter_kind, back[0].votes[0].reason) == ("@judge", "model", "=why")


def test_trl_gets_each_pairs_majority(tmp_path):
    done = export_comparisons(STORED, path := tmp_path / "out.jsonl", "trl")
    assert (done.rows, done.left_out) == (28, 1)
    assert verdicts(read(path).records) == verdicts(STORED[:1])


def test_label_studio_tasks_come_back_once_labelled(tmp_path):
    export_comparisons(STORED[1:], path := tmp_path / "tasks.json", "label-studio")
    (task,) = json.loads(path.read_text())
    task["annotations"] = [{"completed_by": 1, "result": [{"type": "pairwise", "value": {"selected": "left"}}]}]
    (back,) = read_rows(tmp_path, task).records
    assert (back.prompt, back.votes[0].voter_kind) == (CHAT, "person")
    assert verdicts([back]) == [f"{task['data']['answer1']}>{task['data']['answer2']}"]
