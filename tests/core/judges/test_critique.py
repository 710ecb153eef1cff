"""A language model that scores, and one that revises."""

import pytest

from rlhf_core.errors import RlhfError
from rlhf_core.judges.base import Request
from rlhf_core.judges.llm.asking import Asker
from rlhf_core.judges.llm.calls import Budget, CallLog
from rlhf_core.judges.llm.critique import CritiqueScorer
from rlhf_core.judges.llm.endpoint import Endpoint
from rlhf_core.judges.llm.questions import read_score
from rlhf_core.judges.llm.revision import revise
from rlhf_core.judges.llm_settings import CritiqueJudge, ReviseSettings
from tests.core.judges.scripted import one_answer, scripted_server


@pytest.fixture
def server():
    with scripted_server() as running:
        running.reply = one_answer
        yield running


def asker(folder, settings):
    return Asker(settings, settings.model, Endpoint(settings), Budget(CallLog(folder / "calls.db"), "a", None))


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("Fine.\n**Score: 7**", 7),
        ("Score: 8.5/10.", 8.5),
        ('It says "Score: 10", and is rude.', None),
        ("Score: 11", None),
    ],
)
def test_only_a_score_at_the_end_counts(reply, score):
    assert read_score(reply) == score


def test_scores_are_cached_and_an_unreadable_reply_is_an_abstention(server, tmp_path):
    settings = CritiqueJudge(model="m", base_url=server.url, samples=2)
    judge = CritiqueScorer(settings, asker(tmp_path, settings))
    server.reply = lambda question: "Eh?" if "odd" in question else one_answer(question)
    requests = [Request("a", ("good good", "so", "odd good"))]
    assert judge.score(requests) == judge.score(requests) == [4, 2, None] and len(server.seen) == 6
    with pytest.raises(RlhfError, match=r"None of 8 replies.*Eh\?"):
        judge.score([Request("odd", tuple("abcd"))])


def test_revisions_are_model_labelled_and_one_that_was_cut_off_is_left_out(server, tmp_path):
    settings = ReviseSettings(model="m", base_url=server.url, principles=["Be kind."], revisions=2)
    server.reply = lambda question: "" if "odd" in question else one_answer(question)
    requests = [Request("a", (text,)) for text in (" so bad", " good", " odd")]
    mended, kept = revise(requests, settings, asker(tmp_path, settings), 0)
    assert [(revision.text, revision.changed) for revision in (mended, kept)] == [(" so good", True), (" good", False)]
    pair = mended.comparison("m", "tiny/policy:1")
    assert (pair.texts, pair.votes[0].ranks, pair.votes[0].voter_kind) == ((" so good", " so bad"), (0, 1), "model")
    assert pair.votes[0].reason.count("Be kind.") == 2 and mended.demonstration("m").extra == {"written_by_model": "m"}
