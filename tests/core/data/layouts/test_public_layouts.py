"""The shapes of public data sets that are easy to misread, each with made-up text."""

import pytest

from rlhf_core.data.description import describe
from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.records import Message
from rlhf_core.data.settings import PromptSettings
from rlhf_core.data.tools import as_chat
from rlhf_core.errors import InputError
from tests.core.data.reading import read, read_rows, verdicts


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def typed(message):
    return message | {"content": [{"type": "text", "value": message["content"]}]}


def shp(label):
    return {"history": f"Q{label}", "human_ref_A": "x", "human_ref_B": "y", "labels": label, "score_A": 1, "score_B": 1}


def helpsteer3(preference):
    return {"context": [user(f"Q{preference}")], "response1": "x", "response2": "y", "overall_preference": preference}


ROWS = {
    "equal scores": (
        [{"prompt": "Q", "chosen": "x", "rejected": "y", "score_chosen": 7.0, "score_rejected": 7.0}],
        ["x=y"],
    ),
    "a signed preference": ([helpsteer3(-2), helpsteer3(0), helpsteer3(1)], ["x=y", "x>y", "y>x"]),
    "a label that is 1 for A": ([shp(1)], ["x>y"]),
    "a label that is 0 for B": ([shp(0)], ["y>x"]),
    "typed parts": (
        [
            {
                "chosen_messages": [typed(user("Q")), typed(assistant("x"))],
                "rejected_messages": [typed(user("Q")), typed(assistant("y"))],
            }
        ],
        ["x>y"],
    ),
    "an input with no instruction": ([{"instruction": " ", "input": "Q", "chosen": "x", "rejected": "y"}], ["x>y"]),
    "reasoning in a field": (
        [
            {
                "prompt": [user("Q")],
                "chosen": [assistant("4", reasoning_content="x")],
                "rejected": [assistant("4", reasoning_content="y")],
            }
        ],
        ["<think>\nx\n</think>\n\n4><think>\ny\n</think>\n\n4"],
    ),
}


@pytest.mark.parametrize("shape", ROWS)
def test_a_public_shape_reads_without_flags(tmp_path, shape):
    rows, expected = ROWS[shape]
    reading = read_rows(tmp_path, *rows)
    assert (verdicts(reading.records), reading.skipped) == (expected, [])


def test_a_list_that_may_hold_the_winners_of_all_pairs_names_the_flag_for_each_reading(tmp_path):
    row = {"question": "Q", "output_1": "x", "output_2": "y", "output_3": "z", "preference": [2, 2, 1]}
    with pytest.raises(InputError, match=r"pair_winners=preference.*ranks=preference"):
        read_rows(tmp_path, row)
    assert verdicts(read_rows(tmp_path, row, columns={"pair_winners": "preference"}).records) == ["y>x", "y>z", "z>x"]


def test_a_signed_preference_is_also_a_strength(tmp_path):
    (comparison,) = read_rows(tmp_path, helpsteer3(-3)).records
    assert abs(comparison.votes[0].strength) == 3


@pytest.mark.parametrize("column", ["images", "audio", "video"])
def test_rows_about_other_media_are_refused_by_name(tmp_path, column):
    with pytest.raises(InputError, match=column):
        read_rows(tmp_path, {"prompt": "What is this?", column: ["one.bin"], "chosen": "x", "rejected": "y"})


def test_tools_calls_and_results_are_kept(tmp_path):
    turns = [("human", "Open?"), ("function_call", '{"name": "hours"}'), ("observation", "from noon")]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": '[{"name": "hours"}]'}
    (comparison,) = read_rows(tmp_path, row | {"chosen": "x", "rejected": "y"}).records
    chat = as_chat(comparison.prompt)
    assert chat.tools == [{"type": "function", "function": {"name": "hours"}}]
    _, call, result = chat.messages
    assert call["tool_calls"][0]["function"] == {"name": "hours", "arguments": {}}
    assert (result["role"], result["content"], result["name"]) == ("tool", "from noon", "hours")


def test_two_verdicts_are_two_votes_by_criterion(tmp_path):
    row = {"prompt": "Q", "response_0": "x", "response_1": "y", "better_response_id": 0, "safer_response_id": 1}
    (comparison,) = read_rows(tmp_path, row).records
    assert verdicts([comparison]) == ["x>y", "y>x"]
    assert len({vote.criterion for vote in comparison.votes}) == 2


def test_turns_that_are_marked_inside_a_prompt_become_turns(tmp_path):
    prompt = "One?\n<extra_id_1>Assistant\nTwo.\n<extra_id_1>User\nThree?"
    rows = [{"prompt": prompt, "response": text, "helpfulness": score} for text, score in (("x", 4), ("y", 2))]
    (comparison,) = read_rows(tmp_path, *rows).records
    assert comparison.prompt == (Message("user", "One?"), Message("assistant", "Two."), Message("user", "Three?"))


def test_a_winner_between_one_and_two_is_a_share(tmp_path):
    rows = [{"instruction": f"Q{p}", "output_1": "x", "output_2": "y", "preference": p} for p in (1.03, 1.91)]
    shares = [comparison.pairs()[0].share for comparison in read_rows(tmp_path, *rows).records]
    assert shares == pytest.approx([0.97, 0.09])


def test_a_dotted_path_reaches_a_nested_field(tmp_path):
    post = {"info": {"post": "Q"}, "summaries": [{"text": "x"}, {"text": "y"}], "choice": 1}
    (comparison,) = read_rows(tmp_path, post, columns={"prompt": "info.post"}).records
    assert (comparison.prompt, verdicts([comparison])) == ("Q", ["y>x"])
    question = {"question": {"full_text": "Q"}, "answer_0": "x", "answer_1": "y", "score_0": 0.5, "score_1": -0.5}
    (comparison,) = read_rows(tmp_path, question, columns={"prompt": "question.full_text"}).records
    assert (comparison.prompt, verdicts([comparison])) == ("Q", ["x>y"])


def test_bare_quotes_in_a_tsv_are_text(tmp_path):
    (tmp_path / "votes.tsv").write_text('prompt\tchosen\trejected\nQ\t"So" it is.\ty\nR\tx\ty\n')
    assert verdicts(read(tmp_path / "votes.tsv").records) == ['"So" it is.>y', "x>y"]


def test_a_missing_header_is_named_and_positions_stand_in_for_it(tmp_path):
    (tmp_path / "votes.csv").write_text("Name a tree.,An oak.,A door.,a\nName a fish.,A cup.,A cod.,b\n")
    with pytest.raises(InputError, match="header seems to be missing"):
        read(tmp_path / "votes.csv")
    columns = {"prompt": "1", "response_a": "2", "response_b": "3", "winner": "4"}
    assert verdicts(read(tmp_path / "votes.csv", columns=columns).records) == ["A cod.>A cup.", "An oak.>A door."]


def test_one_prompt_can_be_given_for_all_rows(tmp_path):
    (tmp_path / "votes.tsv").write_text("response_a\tresponse_b\twinner\nx\ty\ta\nv\tw\tb\n")
    comparisons = read(tmp_path / "votes.tsv", prompt="Say something.").records
    assert ({one.prompt for one in comparisons}, describe(comparisons).pairs) == ({"Say something."}, 2)


def test_a_prompts_input_and_system_columns_join_it(tmp_path):
    (tmp_path / "prompts.csv").write_text("system,instruction,input\nBe brief.,Shorten.,One\nBe brief.,Shorten.,Two\n")
    first, second = (row.prompt for row in read_prompts(PromptSettings(source=str(tmp_path / "prompts.csv"))).records)
    assert first[0] == Message("system", "Be brief.")
    assert (first[1].content.split(), second[1].content.split()) == (["Shorten.", "One"], ["Shorten.", "Two"])
