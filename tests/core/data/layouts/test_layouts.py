import pytest

from rlhf_core.data.records import Message, as_messages
from rlhf_core.errors import InputError
from tests.core.data.reading import read_rows, verdicts

USER = {"role": "user", "content": "Hi"}
YES, NO = ({"role": "assistant", "content": text} for text in ("Yes", "No"))
AB = {"prompt": "Hi", "response_a": "No", "response_b": "Yes"}
ITEMS = [{"id": 1, "title": "One", "body": "No"}, {"id": 2, "title": "Two", "body": "Yes"}]


def task(data, kind, value, **annotation):
    result = [{"from_name": "x", "type": kind, "value": value}]
    return {
        "id": 1,
        "data": {"prompt": "Hi", **data},
        "annotations": [{"completed_by": 7, "result": result, **annotation}],
    }


LAYOUTS = {
    "TRL, text": {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
    "TRL, prompt apart": {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
    "TRL, prompt inside": {"chosen": [USER, YES], "rejected": [USER, NO]},
    "UltraFeedback": {"prompt": "Hi", "chosen": [USER, YES], "rejected": [USER, NO], "messages": [USER, YES]},
    "hh-rlhf": {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
    "OpenAI": {"input": {"messages": [USER]}, "preferred_output": [YES], "non_preferred_output": [NO]},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Hi"}],
        "chosen": {"from": "gpt", "value": "Yes"},
        "rejected": {"from": "gpt", "value": "No"},
    },
    "Alpaca": {"instruction": "Hi", "input": "", "chosen": "Yes", "rejected": "No"},
    "Alpaca, ranked": {"instruction": "Hi", "input": "", "output": ["Yes", "No"], "history": []},
    "winner": AB | {"winner": "B"},
    "winner by column": AB | {"winner": "Response B"},
    "winner by model": AB | {"model_a": "old", "model_b": "new", "winner": "new"},
    "numbered": {"input": "Hi", "output_1": "No", "output_2": "Yes", "label": 2},
    "arena": {"conversation_a": [USER, NO], "conversation_b": [USER, YES], "winner": "model_b"},
    "one-hot": AB | {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0},
    "one-hot with lists": {"prompt": '["Hi"]', "response_a": '["No"]', "response_b": '["Yes"]'}
    | {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0},
    "two scores": AB | {"score_a": "3,5", "score_b": 10},
    "list with ranks": {"prompt": "Hi", "responses": ["No", "Yes"], "ranks": [2, 1]},
    "list with scores": {"prompt": "Hi", "responses": ["No", "Yes"], "scores": [1, 2]},
    "list of objects": {"prompt": "Hi", "answers": [{"answer": "No", "rank": 2}, {"answer": "Yes", "rank": 1}]},
    "RewardBench 2": {"prompt": "Hi", "chosen": ["Yes"], "rejected": ["No"], "num_correct": 1},
    "Label Studio pairwise": task({"answer1": "No", "answer2": "Yes"}, "pairwise", {"selected": "right"}),
    "Label Studio ranker": task({"items": ITEMS}, "ranker", {"ranker": {"rank": ["2", "1"]}}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_says_the_same(tmp_path, name):
    row = LAYOUTS[name]
    row = row | {"data": row["data"] | {"topic": "x"}} if "data" in row else row | {"topic": "x"}
    (comparison,) = read_rows(tmp_path, row).records
    assert as_messages(comparison.prompt) == (Message("user", "Hi"),)
    assert verdicts([comparison]) == ["Yes>No"]
    assert comparison.extra["topic"] == "x"


@pytest.mark.parametrize(
    "votes",
    [
        {"votes": ["a", "b", "tie"]},
        {"votes": "A; b; Tie"},
        {"rater_1": "a", "rater_2": "b", "rater_3": "tie", "rater_4": ""},
    ],
)
def test_several_votes_in_a_row(tmp_path, votes):
    assert verdicts(read_rows(tmp_path, AB | votes).records) == ["No=Yes", "No>Yes", "Yes>No"]


def test_scored_rows_are_grouped_by_prompt_and_a_lone_one_is_counted(tmp_path):
    rows = [("p", "x", 4), ("q", "lone", 1), ("p", "y", 2), ("p", "z", 2)]
    reading = read_rows(tmp_path, *({"prompt": p, "response": r, "helpfulness": h, "verbosity": 9} for p, r, h in rows))
    assert verdicts(reading.records) == ["x>y", "x>z", "y=z"]
    assert [row.place for row in reading.skipped] == ["line 2"]


def test_no_part_of_a_conversation_is_dropped(tmp_path):
    whole = {"system": "S", "chosen": [USER, YES], "rejected": [USER, NO]}
    opened = {"prompt": [USER, YES], "chosen": ", sir", "rejected": "!"}
    first, second = read_rows(tmp_path, whole, opened).records
    assert ([message.content for message in first.prompt], second.texts) == (["S", "Hi"], ("Yes, sir", "Yes!"))


def test_alpacas_parts_make_one_conversation(tmp_path):
    row = {"system": "S", "history": [["Q", "A"]], "instruction": "Add", "input": "1 2", "chosen": "3", "rejected": "4"}
    (comparison,) = read_rows(tmp_path, row).records
    assert [message.content for message in comparison.prompt] == ["S", "Q", "A", "Add\n1 2"]


@pytest.mark.parametrize(("turn", "texts", "lead_up"), [(1, ("No", "Yes"), []), (2, ("a2", "b2"), ["Yes", "More"])])
def test_each_side_of_an_arena_keeps_its_own_earlier_turns(tmp_path, turn, texts, lead_up):
    more = {"role": "user", "content": "More"}
    sides = {
        f"conversation_{s}": [USER, first, more, YES | {"content": f"{s}2"}] for s, first in (("a", NO), ("b", YES))
    }
    (comparison,) = read_rows(tmp_path, sides | {"winner": "tie (bothbad)", "turn": turn}).records
    assert comparison.texts == texts
    assert [message.content for message in comparison.prompt_of(comparison.responses[1])] == ["Hi", *lead_up]


@pytest.mark.parametrize(
    ("row", "flag", "options"),
    [
        (AB | {"winner": 1}, "--winner-values", {"winner_values": {"0": "a", "1": "b", "2": "tie"}}),
        (
            {"prompt": "Hi", "response1": "No", "response2": "Yes", "winner": 0},
            "--winner-values",
            {"winner_values": {"0": "b"}},
        ),
        (AB | {"chosen": "B", "rejected": "A"}, "winner=chosen", {"columns": {"winner": "chosen"}}),
        (
            AB | {"label": "tie", "rater_1": "b", "rater_2": "-"},
            "could each be the winner",
            {"columns": {"winner": ["rater_1", "rater_2"]}},
        ),
        (
            AB | {"winner": "b", "question": "Be nice"},
            "could each be the prompt",
            {"columns": {"prompt": ["question", "prompt"]}},
        ),
        ({"prompt": "Hi", "output": ["Yes", "No"], "label": 0}, "winner=label", {"columns": {"winner": "label"}}),
        (AB | {"winner": "a", "choice": "b"}, "--column 'winner=", {"columns": {"winner": "choice"}}),
        (
            {"prompt": "Hi", "responses": ["Yes", "No"]},
            "--column 'ranked=responses'",
            {"columns": {"ranked": "responses"}},
        ),
        (
            {"prompt": "Hi", "responses": ["No", "Yes"], "ranking": [1, 0]},
            "ranks=ranking",
            {"columns": {"order": "ranking"}},
        ),
        (
            {"Q": "Hi", "Up": "Yes", "Down": "No"},
            "--column prompt=",
            {"columns": {"prompt": "q", "chosen": "up", "rejected": "down"}},
        ),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_flag_that_settles_it(tmp_path, row, flag, options):
    with pytest.raises(InputError, match=flag):
        read_rows(tmp_path, row)
    assert verdicts(read_rows(tmp_path, row, **options).records) == ["Yes>No"]


def test_bad_rows_are_counted_by_line(tmp_path):
    good = AB | {"winner": "a"}
    cancelled = task({"answer1": "x", "answer2": "y"}, "pairwise", {"selected": "left"}, was_cancelled=True)
    bad = [
        "{broken",
        good | {"response_b": None},
        good | {"winner": "both ok, but A is better"},
        good | {"prompt": " "},
        cancelled,
        "7",
    ]
    reading = read_rows(tmp_path, good, "", *bad)
    assert (len(reading.records), [row.place for row in reading.skipped]) == (1, [f"line {n}" for n in range(3, 9)])
