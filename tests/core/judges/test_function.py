from concurrent.futures import ThreadPoolExecutor

import pytest

from rlhf_core.data.records import Message
from rlhf_core.errors import InputError
from rlhf_core.judges.base import RankByScore, Request, parts_of
from rlhf_core.judges.user.function import load_function

CHAT = (Message("user", "first"), Message("assistant", "reply"), Message("user", "last"))
ASKED = [Request("long prompt", ("a", "bbb"), {"answer": "bbb", "weight": 7})]


def judge(tmp_path, body, parameters="prompts, responses", keyword="def", **options):
    (tmp_path / "judge.py").write_text(f"{keyword} score({parameters}):\n    {body}\n")
    return load_function(f"{tmp_path}/judge.py:score", **options)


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


@pytest.mark.parametrize(
    ("parameters", "responses"),
    [
        ("questions, answers", "answers"),
        ("questions, responses", "responses"),
        ("questions, completions", "completions"),
        ("responses, prompts", "responses"),
        ("texts, prompts", "texts"),
        ("response, prompt", "response"),
        ("question, answer", "answer"),
        ("completions, prompts, **kwargs", "completions"),
        ("answer, completions, **kwargs", "completions"),
        ("completions, trainer_state, log_metric", "completions"),
        ("*, completions", "completions"),
        ("prompts, responses, /", "responses"),
        ("**kwargs", "kwargs['completions']"),
        ("*args", "args[1]"),
    ],
)
def test_arguments_are_never_crossed(tmp_path, parameters, responses):
    assert judge(tmp_path, f"return map(len, {responses})", parameters).score(ASKED) == [1, 3]


@pytest.mark.parametrize(
    ("parameters", "column"),
    [
        ("completions, answer, **kwargs", "answer"),
        ("answer, completions", "answer"),
        ("completions, **kwargs", "kwargs['answer']"),
        ("prompts, completions, answer=None", "answer"),
    ],
)
def test_columns_come_by_name(tmp_path, parameters, column):
    body = f"return [text == wanted for text, wanted in zip(completions, {column})]"
    assert judge(tmp_path, body, parameters).score(ASKED) == [0, 1]


@pytest.mark.parametrize("parameters", ["answer, responses", "outputs, answer"])
def test_a_column_among_the_first_two_parameters_is_not_given_the_prompts(tmp_path, parameters):
    assert judge(tmp_path, f"return [a == b for a, b in zip({parameters})]", parameters).score(ASKED) == [0, 1]


def test_a_decorator_that_hides_the_signature_crosses_nothing(tmp_path):
    (tmp_path / "judge.py").write_text(
        "def logged(function):\n    return lambda *args, **kwargs: function(*args, **kwargs)\n"
        "score = logged(lambda completions, prompts=None, **kwargs: map(len, completions))\n"
    )
    assert load_function(f"{tmp_path}/judge.py:score").score(ASKED) == [1, 3]


def test_a_function_that_catches_its_errors_still_gets_messages(tmp_path):
    body = "try: return [len(c[0]['content']) for c in completions]\n    except Exception: return [0, 0]"
    assert judge(tmp_path, body, "completions").score(ASKED) == [1, 3]


def test_an_exit_in_an_async_function_leaves_the_loop_running(tmp_path):
    with pytest.raises(InputError, match=r"sys\.exit"):
        judge(tmp_path, "raise SystemExit(1)", keyword="async def").score(ASKED)
    assert judge(tmp_path, "return [1, 2]", keyword="async def", timeout=5).score(ASKED) == [1, 2]


def test_a_setting_is_not_replaced_by_a_column_of_its_name(tmp_path):
    assert judge(tmp_path, "return [weight] * 2", "prompts, responses, weight=2").score(ASKED) == [2, 2]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("completions, solution", "takes `solution`, and the prompts have no such column"),
        ("completions, completion_ids", "a judge gets only text"),
        ("text", "must take \\(prompts, responses\\)"),
    ],
)
def test_a_parameter_that_cannot_be_filled_is_named(tmp_path, parameters, message):
    with pytest.raises(InputError, match=message):
        judge(tmp_path, "return [0, 0]", parameters).score(ASKED)


def test_a_function_that_expects_messages_gets_them(tmp_path):
    body = "return [len(c[0]['content']) + len(p[-1]['content']) for p, c in zip(prompts, completions)]"
    assert judge(tmp_path, body, "prompts, completions, **kwargs").score(ASKED) == [12, 14]
    assert judge(tmp_path, "return map(len, completions)", "completions", text_format="messages").score(ASKED) == [1, 1]


def test_an_async_function_keeps_one_event_loop(tmp_path):
    scorer = judge(tmp_path, "import asyncio; return [id(asyncio.get_running_loop())] * 2", keyword="async def")
    assert scorer.score(ASKED) == scorer.score(ASKED)


@pytest.mark.parametrize(
    ("result", "totals", "parts"),
    [
        ("[None, 2]", [None, 2], {}),
        ("{'tone': [1, 2], 'is it short?': [None, 5]}", [1, 7], {"tone": [1, 2], "is_it_short_": [None, 5]}),
        ("[{'tone': 1}, {'tone': 2, 'short': 5}]", [1, 7], {"tone": [1, 2], "short": [None, 5]}),
        ("[{'score': 1, 'tone': 4}, None]", [1, None], {"tone": [4, None]}),
    ],
)
def test_none_is_no_score_and_parts_are_added_up(tmp_path, result, totals, parts):
    scores = judge(tmp_path, f"return {result}").score(ASKED)
    assert (scores, parts_of(scores)) == (totals, parts)


@pytest.mark.parametrize(
    ("keyword", "body"),
    [
        ("def", "import time; time.sleep(30)"),
        ("def", "import re; re.match('(a+)+$', 'a' * 60 + 'b')"),
        ("def", "import signal, time; signal.alarm(0); time.sleep(30)"),
        ("def", "try: import time; time.sleep(30)\n    except: return [0, 0]"),
        ("async def", "import asyncio; await asyncio.sleep(30)"),
    ],
)
def test_a_function_that_hangs_is_stopped(tmp_path, keyword, body):
    with pytest.raises(InputError, match=r"was stopped.* after 0.05 s on 2 answer.*`timeout`"):
        judge(tmp_path, body, keyword=keyword, timeout=0.05).score(ASKED)


def test_the_limit_also_holds_outside_the_main_thread(tmp_path):
    scorer = judge(tmp_path, "import time; time.sleep(2)", timeout=0.05)
    with ThreadPoolExecutor(1) as thread, pytest.raises(InputError, match="was stopped"):
        thread.submit(scorer.score, ASKED).result()
