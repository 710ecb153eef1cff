import json

import pytest

from rlhf_core.data.demonstrations import read_demonstrations, winners
from rlhf_core.data.prompts import read_texts
from rlhf_core.data.records import Comparison, Message, Response, Vote
from rlhf_core.data.settings import PromptSettings
from rlhf_core.data.solutions import read_solutions
from rlhf_core.errors import InputError

ASKED, SAID, AGAIN = Message("user", "Hi"), Message("assistant", "Yes"), Message("user", "And?")
TURNS = [{"role": turn.role, "content": turn.content} for turn in (ASKED, SAID, AGAIN, Message("assistant", "No"))]


def read(folder, *rows, reader=read_demonstrations):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return reader(PromptSettings(source=str(folder / "rows.jsonl")))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Hi", "messages": TURNS}, [((ASKED,), "Yes"), ((ASKED, SAID, AGAIN), "No")]),
        ({"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]]}, [((ASKED, SAID, AGAIN), "No")]),
        ({"messages": TURNS[:2], "answer": 42}, [((ASKED,), "Yes")]),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}, [((ASKED,), "Yes")]),
        ({"instruction": "Add", "input": "1, 2", "output": 3}, [("Add\n\n1, 2", "3")]),
        ({"instruction": "And?", "history": [["Hi", "Yes"]], "output": "No"}, [((ASKED, SAID, AGAIN), "No")]),
        ({"system": "Be", "prompt": "Hi", "completion": "Yes"}, [((Message("system", "Be"), ASKED), "Yes")]),
        ({"prompt": TURNS[:1], "completion": TURNS[1:2]}, [((ASKED,), "Yes")]),
        ({"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "…"}, [((ASKED,), "Yes")]),
        ({"prompt": "Hi", "chosen": TURNS[:2], "rejected": []}, [((ASKED,), "Yes")]),
    ],
)
def test_each_layout(tmp_path, row, expected):
    assert [(record.prompt, record.response) for record in read(tmp_path, row).records] == expected


def test_rows_with_nothing_to_learn_are_counted(tmp_path):
    bad = [
        {"prompt": "Hi"},
        {"prompt": "Hi", "output": " "},
        {"messages": TURNS[:1]},
        {"output": "Yes"},
        "Hi",
        {"messages": [1]},
    ]
    assert [row.place for row in read(tmp_path, *bad, {"question": "Hi", "answer": "Yes"}).skipped] == [
        f"line {n}" for n in range(1, 7)
    ]
    with pytest.raises(InputError, match=r"no usable rows.*no messages"):
        read(tmp_path, bad[0])


def test_self_instruct(reference_data):
    reading = read_demonstrations(PromptSettings(source=str(reference_data / "self_instruct/seed_tasks.jsonl")))
    assert (len(reading.records), reading.skipped) == (175, []) and reading.records[1].prompt.endswith("Right : Left")


def test_a_corpus_keeps_its_answers_and_prefers_its_text(tmp_path):
    rows = read(tmp_path, {"prompt": "Hi", "text": "Hi there"}, {"messages": TURNS[:2]}, "Bare", reader=read_texts)
    assert [row.prompt for row in rows.records] == ["Hi there", (ASKED, SAID), "Bare"]
    with pytest.raises(InputError, match=r"no text.*question, answer"):
        read(tmp_path, {"question": "Hi", "answer": "Yes"}, reader=read_texts)


def test_a_tie_has_no_winner():
    votes = [
        Comparison(name, (Response("a"), Response("b")), (Vote(ranks),))
        for name, ranks in [("x", (1, 0)), ("y", (0, 0))]
    ]
    assert [(row.prompt, row.response) for row in winners(votes * 2)] == [("x", "b")]


def test_step_labels(tmp_path):
    labels = [[True, False], ["+", "-"], [1, -1], [1], [1, 0.5], [0, -1]]
    reading = read(
        tmp_path,
        *({"prompt": "Hi", "completions": ["a", "b"], "labels": spelling} for spelling in labels),
        reader=read_solutions,
    )
    assert [row.labels for row in reading.records] == [(True, False)] * 3 and len(reading.skipped) == 3
