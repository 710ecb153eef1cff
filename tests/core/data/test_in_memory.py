"""A table in memory reads as the same table in a file does."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from rlhf_core.data.export import export_comparisons
from rlhf_core.data.in_memory import comparisons_frame, preferences_from, prompts_from
from rlhf_core.data.records import Message, PromptRow
from rlhf_core.errors import InputError
from tests.core.data.reading import verdicts


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


PAIR = {"prompt": "p", "response_a": "x", "response_b": "y"}
TABLES = {
    "side by side": [
        PAIR | {"winner": "a", "annotator": "Ann", "strength": 2.5, "topic": "tea"},
        PAIR | {"winner": "tie", "annotator": None, "strength": None, "topic": "tea"},
        PAIR | {"prompt": "=q", "winner": "b", "annotator": "Bo", "strength": 1.0, "topic": None},
    ],
    "conversations": [{"chosen": chat("p", "x", "go on", "x2"), "rejected": chat("p", "y", "go on", "y2")}],
    "ranked": [{"prompt": "p", "responses": ["x", "y", "z", "w"], "scores": [1.0, 3.0, None, 2.0], "label": 7}],
    "scored": [{"prompt": "p", "response": text, "score": score} for text, score in (("x", 1), ("y", 4))],
}


def votes_of(comparisons):
    """All that each vote says on each pair, whichever side an answer is on."""
    votes = []
    for comparison in comparisons:
        for vote in comparison.votes:
            for i, j, point in vote.points():
                points = {comparison.responses[i]: point, comparison.responses[j]: 1 - point}
                sides = sorted((repr(response), float(won)) for response, won in points.items())
                extra = json.dumps({**comparison.extra, **(vote.extra or {})}, sort_keys=True)
                details = (vote.voter, vote.voter_kind, vote.strength, vote.criterion, vote.reason)
                votes.append(repr((comparison.prompt, sides, details, extra)))
    assert votes
    return sorted(votes)


@pytest.mark.parametrize("layout", TABLES)
def test_every_kind_of_table_gives_the_records_of_the_file(tmp_path, layout):
    rows = TABLES[layout]
    path = tmp_path / "votes.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_parquet(tmp_path / "votes.parquet")
    dataset = datasets.Dataset.from_list(rows)
    tables = [
        rows,
        pd.DataFrame(rows),
        pd.DataFrame(rows, index=[9] * len(rows)),
        pd.read_parquet(tmp_path / "votes.parquet"),  # its lists are NumPy arrays
        pd.read_parquet(tmp_path / "votes.parquet", dtype_backend="pyarrow"),  # its gaps are pd.NA
        dataset,
        dataset.with_format("pandas"),
        datasets.DatasetDict(train=dataset),
    ]
    expected = preferences_from(path).records
    for table in tables:
        assert preferences_from(table, source="votes.jsonl").records == expected


def test_pandas_and_numpy_types_become_plain_values():
    frame = pd.DataFrame(
        {
            "Question": ["p", "q"],
            "old": [np.str_("x"), np.int64(7)],
            "new": pd.array(["y", "z"], dtype="string"),
            "pick": pd.Categorical([1, 2]),
            "annotator": pd.array([12, pd.NA], dtype="Int64"),
            "when": pd.to_datetime(["2024-05-01", None]),
            0: [np.array([1.5, np.nan]), np.bool_(True)],
        }
    ).set_index("Question")
    columns = {"response_a": "old", "response_b": "new", "winner": "pick"}
    first, second = preferences_from(frame, columns=columns, winner_values={1: "a", 2: "b"}).records
    assert verdicts([first, second]) == ["x>y", "z>7"]
    assert (first.prompt, first.votes[0].voter, second.votes[0].voter) == ("p", "12", None)
    assert first.extra == {"when": "2024-05-01 00:00:00", "0": [1.5, None]}
    assert json.dumps(second.extra) == '{"when": null, "0": true}'


def test_a_bad_row_is_named_by_its_position_and_index():
    frame = pd.DataFrame({"prompt": ["p", "q"], "chosen": ["x", np.nan], "rejected": "y"}, index=[40, 17])
    assert list(map(str, preferences_from(frame).skipped)) == ["row 2 (index 17): an answer is missing"]


@pytest.mark.parametrize("layout", TABLES)
def test_a_frame_of_votes_and_an_export_read_back_to_the_same_votes(tmp_path, layout):
    comparisons = preferences_from(TABLES[layout], voters="person").records
    export_comparisons(comparisons, tmp_path / "votes.csv", "csv")
    for frame in (comparisons_frame(comparisons), pd.read_csv(tmp_path / "votes.csv")):
        assert votes_of(preferences_from(frame).records) == votes_of(comparisons)


def test_a_frame_of_votes_shows_only_columns_that_say_something():
    frame = comparisons_frame(preferences_from(TABLES["side by side"]).records)
    assert list(frame.columns) == ["prompt", "response_a", "response_b", "winner", "annotator", "strength", "topic"]
    assert list(frame.winner) == ["a", "tie", "b"]
    assert list(comparisons_frame([]).columns) == ["prompt", "response_a", "response_b", "winner"]


def test_prompts_may_be_texts_conversations_or_rows():
    texts = [PromptRow("p"), PromptRow("q")]
    for data in (["p", "q"], ("p", "q"), np.array(["p", "q"]), pd.Series(["p", None, "q"], index=[5, 3, 1])):
        assert prompts_from(data).records == texts
    messages = (Message("user", "p"),)
    for data in ([chat("p", "an answer")], [messages], pd.Series([np.array(chat("p"))])):
        assert prompts_from(data).records == [PromptRow(messages)]
    frame = pd.DataFrame({"ask": ["2+2"], "answer": [4]})
    assert prompts_from(frame, column="ask").records == [PromptRow("2+2", {"answer": 4})]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "the list has no usable rows. It is empty"),
        ([PAIR | {"winner": 1}], {}, "the list, row 1: 'winner' is 1"),
        ([PAIR], {"colums": {}}, "Did you mean 'columns'"),
        (PAIR, {}, "the dict cannot be read. Give a path"),
        (pd.DataFrame([[1, 2]], columns=["winner", "Winner"]), {}, "the DataFrame: two columns"),
        (datasets.DatasetDict(test=datasets.Dataset.from_list([PAIR])), {}, "no split 'train'.*one of test"),
        (Path("no/folder"), {}, "does not exist"),
        ([json.loads("[" * 70 + "]" * 70)], {}, "row 1: a row is nested more than 64"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(data, options, message):
    with pytest.raises(InputError, match=message):
        preferences_from(data, **options)


def test_reading_a_list_imports_neither_pandas_nor_datasets():
    code = (
        "import sys; from rlhf_core.data.in_memory import prompts_from; prompts_from([{'prompt': 'p', 'n': 1}]);"
        "assert not {'pandas', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
