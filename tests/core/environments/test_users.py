"""A language model as the simulated user, and a logged conversation replayed."""

import pytest

from rlhf_core.data.records import Message, PromptRow
from rlhf_core.environments.environment import ToolsAndUser, rows_to_play
from rlhf_core.environments.settings import EnvironmentSettings
from rlhf_core.episodes.play import play
from rlhf_core.errors import InputError
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.models.storage.catalog import ModelCatalog
from tests import tiny
from tests.core.environments.test_environment import call, echo, scripted
from tests.core.judges.scripted import scripted_server

ROWS = [PromptRow("Where is it?", {"goal": goal}) for goal in ("Find order 7", "Find order 8")]


def played(replies, rows, tmp_path, **keys):
    settings = EnvironmentSettings(**keys)
    context = JudgeContext(ModelCatalog(), tiny.cpu(), call_log=tmp_path / "calls.db")
    return play(scripted(replies), rows_to_play(rows, settings), 0, environment=ToolsAndUser(settings, context))


def said_by_user(episode):
    return [message.content for message in episode.messages if message.role == "user"]


@pytest.fixture
def server():
    with scripted_server() as server:
        server.reply = lambda question: "[END]" if "Done." in question else question.split("\n\n")[1][-7:]
        server.user = {"model": "any", "base_url": server.url, "retries": 0, "concurrency": 1}
        yield server


def test_a_model_follows_each_rows_goal_sees_no_tool_and_is_paid_once(server, tmp_path):
    replies = ["<think>\nhidden\n</think>\n\nWhich?", call("echo", text="hidden"), "Done."]
    for _ in range(2):
        episodes = played(replies, ROWS, tmp_path, user=server.user, tools=[echo])
        assert list(map(said_by_user, episodes)) == [["Where is it?", "order 7"], ["Where is it?", "order 8"]]
    assert [episode.ending for episode in episodes] == ["done", "done"]
    assert len(server.seen) == 4 and "hidden" not in str(server.seen) and "echo" not in str(server.seen)


def test_a_model_that_fails_or_says_nothing_is_an_outage(server, tmp_path):
    server.faults = [None, (500, {}, "down")]
    assert [one.ending for one in played(["Which?", "Done."], ROWS, tmp_path, user=server.user)] == ["done", "outage"]
    server.reply = lambda question: "" if "order 7" in question else "[END]"
    assert [one.ending for one in played(["Eh?"], ROWS, tmp_path, user=server.user)] == ["outage", "done"]


def test_a_goal_in_a_column_that_is_missing_is_refused(server, tmp_path):
    with pytest.raises(InputError, match="no column 'wish'"):
        played(["Which?"], ROWS, tmp_path, user=server.user | {"column": "wish"})


def test_a_log_is_replayed_from_its_opening_past_a_malformed_call(tmp_path):
    turns = [
        ("system", "Be kind."),
        ("assistant", "Welcome."),
        ("user", "Hi"),
        ("assistant", "A"),
        ("user", "Yes"),
        ("assistant", "B"),
        ("user", "Yes"),
    ]
    log = PromptRow(tuple(Message(*turn) for turn in turns))
    replies = ["One.", "<tool_call>", "Two.", "Three."]
    (episode,) = played(replies, [log], tmp_path, user={"kind": "replay"}, tools=[echo])
    assert [turn.text for turn in episode.turns] == replies and episode.ending == "done"
    assert [text for text in said_by_user(episode) if "error" not in text] == ["Hi", "Yes", "Yes"]
