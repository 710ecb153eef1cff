"""Files that are easy to misread. Each is read rightly, or refused with flags that lead to no misreading."""

import json

import pytest

from rlhf_core.data.demonstrations import read_demonstrations
from rlhf_core.data.description import examples_of
from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.settings import PromptSettings
from rlhf_core.errors import InputError
from tests.core.data.reading import read, read_rows, verdicts


def read_csv(tmp_path, *lines, **options):
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    return read(tmp_path / "rows.csv", **options)


def ratings(reading):
    return sorted((one.texts[0], vote.good) for one in reading.records for vote in one.votes if vote.good is not None)


@pytest.mark.parametrize("names", [("baseline", "tuned"), ("gpt-4o-mini", "our/model-v2"), ("Model A", "Model B")])
@pytest.mark.parametrize(("column", "bad", "good"), [("score", 2, 5), ("thumbs", "down", "up")])
def test_a_system_column_that_may_name_models_is_asked_about(tmp_path, names, column, bad, good):
    lines = f"system,prompt,response,{column}", f"{names[0]},Tea?,no,{bad}", f"{names[1]},Tea?,yes,{good}"
    with pytest.raises(InputError, match=r"model=system.*system=system"):
        read_csv(tmp_path, *lines)
    records = read_csv(tmp_path, *lines, columns={"model": "system"}).records
    assert (verdicts(records), records[0].prompt) == (["yes>no"], "Tea?")


def test_a_system_prompt_is_read_as_one_and_a_short_one_when_told(tmp_path):
    row = {"prompt": "Tea?", "chosen": "yes", "rejected": "no"}
    assert read_rows(tmp_path, row | {"system": "Be brief."}).records[0].prompt[0].content == "Be brief."
    told = read_rows(tmp_path, row | {"system": "pirate"}, columns={"system": "system"})
    assert told.records[0].prompt[0].content == "pirate"


def test_an_answer_that_is_scored_several_times_has_their_mean_and_never_beats_itself(tmp_path):
    rows = [f"Tea?,{text},{score}" for text, scores in (("yes", (5, 4, 2)), ("no", (3, 1, 2))) for score in scores]
    assert verdicts(read_csv(tmp_path, "prompt,response,score", *rows).records) == ["yes>no"]


def test_a_verdict_for_each_pair_of_four_answers_is_not_put_on_the_first_two(tmp_path):
    row = {"question": "q", "preference": [1, 1, 2, 0, 2, 2]}
    row |= {f"prediction {number}": text for number, text in enumerate("abcd", 1)}
    with pytest.raises(InputError, match="pair_winners=preference") as refusal:
        read_rows(tmp_path, row)
    assert "--column winner" not in str(refusal.value)
    records = read_rows(tmp_path, row, columns={"pair_winners": "preference"}).records
    assert verdicts(records) == ["a>b", "a>c", "b=c", "d>a", "d>b", "d>c"]


@pytest.mark.parametrize("column", ["chosen_index", "best_idx", "winner"])
def test_a_list_of_answers_is_ranked_by_the_index_of_its_best(tmp_path, column):
    assert verdicts(read_rows(tmp_path, {"prompt": "q", "completions": ["x", "y"], column: 1}).records) == ["y>x"]


def test_a_list_is_not_offered_as_sorted_beside_a_column_that_may_rank_it(tmp_path):
    with pytest.raises(InputError, match="winner=top_pick") as refusal:
        read_rows(tmp_path, {"prompt": "q", "completions": ["x", "y"], "top_pick": 1})
    assert "ranked=" not in str(refusal.value)


def test_every_ranked_level_of_a_tree_of_replies_counts(tmp_path):
    def reply(text, rank, *replies):
        return {"role": "assistant", "text": text, "rank": rank, "replies": list(replies)}

    follow_up = {"role": "prompter", "text": "Why?", "replies": [reply("because", 0), reply("so", 1)]}
    tree = {"role": "prompter", "text": "Tea?", "replies": [reply("no", 1), reply("yes", 0, follow_up)]}
    records = read_rows(tmp_path, {"prompt": tree}).records
    assert verdicts(records) == ["because>so", "yes>no"]
    assert [turn.content for turn in records[1].prompt] == ["Tea?", "yes", "Why?"]


def test_a_mistyped_one_of_several_columns_is_refused_by_name(tmp_path):
    row = {"article": "It reopens.", "q": "Sum up.", "chosen": "x", "rejected": "y"}
    columns = {"prompt": ("artcle", "q")}
    with pytest.raises(InputError, match="no column 'artcle'"):
        read_rows(tmp_path, row, columns=columns)
    with pytest.raises(InputError, match="no column 'artcle'"):
        read_prompts(PromptSettings(source=str(tmp_path / "rows.jsonl"), columns=columns))


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", "{0}\n{1}"), ("a.json", "[{0}, {1}]"), ("a.json", '{{"data": [{0}, {1}]}}')]
)
def test_a_row_that_gives_a_key_twice_is_left_out_in_every_form_of_json(tmp_path, name, form):
    row = '{"prompt": "q", "response_a": "x", "response_b": "y", "winner": "a"}'
    (tmp_path / name).write_text(form.format(row, row.replace("}", ', "winner": "b"}')))
    reading = read(tmp_path / name)
    assert (verdicts(reading.records), [row.reason for row in reading.skipped]) == (["x>y"], ["it gives one key twice"])


@pytest.mark.parametrize("columns", [{}, {"thumb": "rating"}])
def test_lone_stars_are_ratings_given_the_score_from_which_an_answer_is_good(tmp_path, columns):
    rows = [{"question": f"q{stars}", "response": f"a{stars}", "rating": stars} for stars in (5, 1, 4)]
    with pytest.raises(InputError, match="--good-from"):
        read_rows(tmp_path, *rows, columns=columns)
    found = ratings(read_rows(tmp_path, *rows, columns=columns, good_from=4))
    assert found == [("a1", False), ("a4", True), ("a5", True)]


def test_several_peoples_ratings_in_a_list_each_count(tmp_path):
    rows = [
        {"question": text, "answer": text, "rating": [first, "good"]} for text, first in (("x", "good"), ("y", "bad"))
    ]
    assert ratings(read_rows(tmp_path, *rows)) == [("x", True), ("x", True), ("y", False), ("y", True)]


def test_a_crowd_batch_lists_all_its_columns_and_a_verdict_may_give_its_reason(tmp_path):
    header = ",".join(
        [*(f"AssignmentDetail{number}" for number in range(30)), "Input.q,Input.one,Input.two,Answer.pick"]
    )
    lines = header, "," * 30 + "Tea?,no,yes,Text 2. It is kind.", "," * 30 + "Cake?,no,yes,Text 2. Or else text 1."
    with pytest.raises(InputError, match=r"Answer\.pick"):
        read_csv(tmp_path, *lines)
    columns = {"prompt": "Input.q", "response_a": "Input.one", "response_b": "Input.two", "winner": "Answer.pick"}
    reading = read_csv(tmp_path, *lines, columns=columns)
    assert (verdicts(reading.records), len(reading.skipped)) == (["yes>no"], 1)


def test_examples_show_each_text_in_the_role_that_it_was_given(tmp_path):
    reading = read_rows(tmp_path, {"prompt": "Tea?", "response_a": "no", "response_b": "yes", "winner": "b"})
    (example,) = examples_of(reading.records)
    assert example.prompt == [{"role": "user", "content": "Tea?"}]
    assert example.answers == [{"verdict": "Better", "text": "yes"}, {"verdict": "Worse", "text": "no"}]


@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss_mask": 0}, {"train": False}])
def test_a_masked_turn_of_a_demonstration_is_not_learned(tmp_path, mask):
    turns = [("user", "Tea?"), ("assistant", "Go away."), ("user", "Please?"), ("assistant", "Yes.")]
    messages = [{"role": role, "content": text} for role, text in turns]
    messages[1] |= mask
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    answers = read_demonstrations(PromptSettings(source=str(tmp_path / "chats.jsonl"))).records
    assert [answer.response for answer in answers] == ["Yes."]


@pytest.mark.parametrize(
    "row",
    [
        {"responses": ["x", "y"], "worst_index": 0},
        {"responses": ["x", "y"], "rejected_idx": 0},
        {"responses": ["x", "y"], "human": [2, 9]},
        {"responses": [{"text": "x", "stars": 1}, {"text": "y", "stars": 5}]},
    ],
)
def test_no_hint_makes_the_worse_answer_win(tmp_path, row):
    with pytest.raises(InputError) as refusal:
        read_rows(tmp_path, {"prompt": "Tea?"} | row)
    assert "ranked=" not in str(refusal.value) and "winner=" not in str(refusal.value)
