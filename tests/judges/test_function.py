import pytest

from rlhf_core.data.records import Message
from rlhf_core.errors import InputError
from rlhf_core.judges.base import RankByScore, Request
from rlhf_core.judges.function import load_function

CHAT = (Message("user", "first"), Message("assistant", "reply"), Message("user", "last"))


def judge(tmp_path, body, parameters="prompts, responses"):
    (tmp_path / "judge.py").write_text(f"def score({parameters}):\n    {body}\n")
    return load_function(f"{tmp_path}/judge.py:score")


def test_it_gets_the_last_user_message_and_what_it_declares(tmp_path):
    body = "return [(prompts[0] == 'last') + len(messages[0]) * 10 + rows[0]['answer']]"
    scorer = judge(tmp_path, body, "prompts, responses, messages, rows")
    assert scorer.score([Request(CHAT, ("x",), {"answer": 500})]) == [531]


def test_equal_scores_tie_and_the_vote_is_a_models(tmp_path):
    comparer = RankByScore(judge(tmp_path, "return map(len, responses)"), "length")
    ((vote,),) = comparer.compare([Request("p", ("aa", "b", "cc", "ddd"))])
    assert (vote.ranks, vote.voter_kind) == ((1, 3, 1, 0), "model")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "raised at line 2: ZeroDivisionError"),
        ("raise SystemExit(0)", "raised at line 2"),
        ("return [1.0]", r"1 score\(s\) for 2 response"),
        ("return [1.0, float('nan')]", "nan for 'b'"),
        ("return ['1', '2']", "'1' for 'a'"),
        ("return None", "NoneType"),
        ("return (", "failed on import"),
    ],
)
def test_a_faulty_judge_is_named(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        judge(tmp_path, body).score([Request("p", ("a", "b"))])


def test_an_edit_changes_its_identity(tmp_path):
    assert judge(tmp_path, "return [1]").identity != judge(tmp_path, "return [2]").identity
