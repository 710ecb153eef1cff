"""The labelling page and the lead's view in a real browser, at a desktop's width and at a phone's."""

import itertools
import re

import httpx
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from rlhf_core.data.records import Message
from rlhf_core.data.tools import with_calls
from rlhf_core.data.transcripts import Transcript
from rlhf_core.judges.base import Request
from rlhf_core.judges.settings import HumanJudge
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.labelling.records import Batch, item_key
from rlhf_pipeline.artifacts.store.workspace import Workspace
from tests.browser import chromium, take_picture
from tests.core.labelling.test_people import label_server
from tests.core.models.test_chat_templates import TOOL_USE
from tests.servers import tls_proxy

TOKEN = "a-token-for-the-tests"
FOUR = ("one", "two", "three", "four")
ON_AN_ORDER = (
    "Your order is on its way.",
    "Send me the order's number, and I will find it.",
    "Orders matter to us. Orders matter to us.",
    "You can track it:\n\n1. Open **Orders**\n2. Choose the lamp",
)
ROUNDS = itertools.count(1)


class Site:
    """One server and one browser for all the tests. Each test posts a batch of its own."""

    def __init__(self, workspace, queue, server, browser):
        self.workspace = workspace
        self.queue = queue
        self.browser = browser
        self.url = server.url
        self.lead_url = re.search(r"http://\S+", server.stderr.readline())[0]

    def post(self, answers=FOUR, items=4, purpose="collect", prompt=None, same_round=False, **settings):
        self.batch = Batch("bot", self.batch.round if same_round else next(ROUNDS), purpose)
        requests = [Request.of(prompt or f"Question {number}", answers, {}) for number in range(items)]
        self.queue.post(self.batch, HumanJudge(**settings), {item_key(request): request for request in requests})

    def open(self, *arguments, **options):
        self.post(*arguments, **options)
        self.browser.get("about:blank")
        self.browser.get(self.url)
        if self.find("#welcome").is_displayed():
            self.press("Ann", Keys.ENTER)
        self.wait(lambda: self.all(".answer"))

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def wait(self, condition):
        return WebDriverWait(self.browser, 30, 0.02).until(lambda _: condition())

    def wait_for(self, progress):
        self.wait(lambda: progress in self.find("#progress").text)

    def place(self, answer, place):
        self.click(self.find(f"[aria-label='Answer {answer}: {place}']"))

    def click(self, button):
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", button)
        button.click()

    def shown(self):
        script = "return [...document.querySelectorAll(arguments[0])].map(button => button.textContent)"
        return self.browser.execute_script(script, ".head [aria-pressed=true], .head .implied")

    def stored(self):
        """The ranks of each vote, in the order in which the answers were shown."""
        votes = [vote for comparison in self.queue.labelled(self.batch).values() for vote in comparison.votes]
        return [[vote.ranks[index] for index in vote.shown] for vote in votes]

    def open_as_lead(self):
        self.browser.get("about:blank")
        self.browser.get(self.lead_url)
        self.wait(lambda: self.all("#batches section"))

    def people(self):
        """The cells of each person's row in the first batch of the lead's view, by name."""
        script = """return [...document.querySelectorAll('section:first-child .person')].map(row =>
            [row.querySelector('.name'), ...row.cells].map(cell => cell.textContent))"""
        return {name: cells for name, *cells in self.browser.execute_script(script)}

    def decide(self, selector, agree=True):
        """Press a button that asks first, and return what it asked."""
        self.click(self.find(selector))
        question = self.browser.switch_to.alert
        text = question.text
        question.accept() if agree else question.dismiss()
        return text

    def vote_on_all(self, person, rank):
        while item := self.queue.next(person):
            self.queue.mark(item.id, person, rank(item.answers))

    def double_click(self, selector):
        """Slowly, so that the server has answered the first click before the second."""
        ActionChains(self.browser).click(self.find(selector)).pause(0.25).click().pause(0.25).perform()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("labelling"))
    queue = LabelQueue(workspace.labels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLHF_LABEL_TOKEN", TOKEN)
        with label_server(workspace.root) as server, chromium() as browser:
            yield Site(workspace, queue, server, browser)


@pytest.fixture(params=[(1280, 800), (375, 667)], ids=["desktop", "phone"])
def site(running, request):
    width, height = request.param
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    running.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    return running


def test_the_best_and_the_fourth_are_stored_as_the_screen_shows_them(site):
    site.open(ON_AN_ORDER, prompt="Where is my lamp? I need it by Friday.", rubric="Prefer the answer that helps most.")
    site.place(1, "Best")
    site.place(3, "4th")
    assert site.shown() == ["Best", "2nd", "4th", "2nd"]
    if site.browser.execute_script("return innerWidth") > 800:
        take_picture(site.browser, "labelling")
    site.find("#submit").click()
    assert site.wait(site.stored) == [[0, 1, 3, 1]]


def test_correcting_a_rank_by_keyboard_makes_no_tie(site):
    site.open()
    site.press("1234", "2", "2", "1", "3", "3", "1")
    assert site.shown() == ["3rd", "2nd", "Best", "4th"]
    site.press(Keys.ENTER)
    site.wait_for("1 of 4")
    assert site.stored() == [[2, 1, 0, 3]]


def test_going_back_shows_each_vote_and_withdraws_none(site):
    site.open()
    for done, keys in enumerate(("21", "12", "43"), 1):
        site.press(keys, Keys.ENTER)
        site.wait_for(f"{done} of 4")
    site.double_click("#back")
    assert site.shown() == ["3rd", "3rd", "2nd", "Best"]
    site.press("u")
    site.wait(lambda: site.shown() == ["Best", "2nd", "3rd", "3rd"])
    site.browser.refresh()
    site.wait(lambda: site.shown() == ["Best", "2nd", "3rd", "3rd"] and "vote stands" in site.find("#notice").text)
    assert len(site.stored()) == 3

    site.press("s", Keys.BACKSPACE, "3", Keys.ENTER)  # there is no skipping an item that has one's vote
    site.wait(lambda: not site.shown())
    assert sorted(site.stored()) == [[1, 0, 2, 2], [1, 1, 0, 1], [2, 2, 1, 0]]
    site.press("u")
    site.wait(site.shown)
    assert "no longer count" in site.decide("#withdraw")
    site.wait(lambda: not site.shown())
    site.double_click("#skip")
    site.wait_for("4 of 4")
    assert len(site.stored()) == 2


@pytest.mark.parametrize("keys", [["s"], ["2", Keys.ENTER]], ids=["skip", "vote"])
def test_a_stale_tab_replaces_no_vote(site, keys):
    site.open()
    site.queue.mark(site.queue.next("Ann").id, "Ann", [0, 1, 2, 3])  # as another tab would
    site.press(*keys)
    site.wait(lambda: "Not saved. You have voted" in site.find("#problem").text)
    assert site.stored() == [[0, 1, 2, 3]]


def test_a_new_rubric_is_announced_and_a_lead_may_keep_the_votes_under_the_old(site):
    site.open(rubric="Prefer the long.")
    site.press("1", Keys.ENTER)
    site.wait_for("1 of 4")
    site.post(same_round=True, rubric="Longer is better.")
    site.press("1", Keys.ENTER)  # the page still shows the old rubric
    site.wait(lambda: "rubric has changed" in site.find("#notice").text)
    assert (site.find("#rubric").text, site.shown(), site.stored()) == ("Longer is better.", [], [])

    site.open_as_lead()
    assert all(text in site.find(".other-rubric").text for text in ("2 vote(s)", "set aside", "Prefer the long."))
    assert "2 vote(s)" in site.decide(".other-rubric button")
    site.wait(lambda: len(site.stored()) == 2)
    with site.queue.transaction() as db:  # for the same test at the other width
        db.execute("DELETE FROM rewordings")


def test_a_reload_keeps_the_draft_and_a_new_tab_keeps_the_token(site):
    site.open()
    site.press("3", "w", "r", "clearer")
    site.browser.refresh()
    site.wait(site.shown)
    assert site.shown() == ["2nd", "2nd", "Best", "2nd"]
    assert site.find("#reason").get_property("value") == "clearer"

    first_tab = site.browser.current_window_handle
    site.browser.switch_to.new_window("tab")
    site.browser.get(site.url.partition("#")[0])
    site.wait(site.shown)
    site.browser.close()
    site.browser.switch_to.window(first_tab)


def test_markdown_and_code_are_rendered_safely_and_can_be_seen_raw(site):
    marked_up = (
        "**Bold** <b onclick=x>tag</b> ![i](i.png) [l](javascript:x)\n\n```python\nif a:\n    b('<i>')\n```\n\n"
        "def f():\n    return 1"
    )
    site.open((marked_up, marked_up + " "))
    rendered = site.find(".rendered")
    assert site.find(".rendered strong").text == "Bold"
    assert not site.all(".rendered :is(b, i, img, a)")
    assert all(text in rendered.text for text in ("<b onclick=x>", "if a:\n    b('<i>')", "def f():\n    return 1"))
    site.find("#raw").click()
    assert (site.find(".answer .text").text.strip(), rendered.is_displayed()) == (marked_up, False)
    site.press("v")


def test_the_controls_stay_in_reach_beside_long_answers(site):
    long_answer = "Word after word.\n\n" * 200 + "```\n" + "wide " * 200 + "\n```"
    site.open((long_answer, long_answer + " "))
    site.browser.execute_script("document.querySelector('main').scrollTop = 2000")
    in_reach = """
        const box = arguments[0].getBoundingClientRect();
        const onTop = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
        return onTop.closest("button") === arguments[0]
    """
    assert all(site.browser.execute_script(in_reach, site.find(one)) for one in (".head button", "#skip"))
    assert site.browser.execute_script(
        "const m = document.querySelector('main'); return m.scrollWidth <= m.clientWidth"
    )


def test_the_final_test_does_not_look_like_the_first_wait(site):
    site.open()
    assert not site.find("#final-test").is_displayed()
    site.open(purpose="gold")
    assert (site.find("#final-test").is_displayed(), "final test" in site.find("#batch").text) == (True, True)


def test_tool_use_is_shown_and_reasoning_is_folded(site):
    site.open(("<think>\n<b>secret</b>\n</think>\n\nWet.", "<think>\nnever ends"), items=1, prompt=TOOL_USE)
    shown = site.find("main").text
    assert all(text in shown for text in ("Of a city.", '"city": "Oslo"', "drizzle", "Wet."))
    assert "secret" not in shown
    for summary in site.all("summary"):
        summary.click()
    assert "<b>secret</b>" in site.find("main").text


def test_whole_conversations_stand_side_by_side_as_text(site):
    call = with_calls("", {"name": "look_up", "arguments": {"order": 4417}})
    asked = (Message("assistant", "What is the order's number?"), Message("user", "<b>4417</b>"))
    solved = Transcript("It has **shipped**.", (*asked, Message("assistant", call), Message("tool", "shipped")))
    site.open((solved, Transcript("Which order was that?", asked, ending="turns")), items=1, prompt="Where is my lamp?")
    by_length = sorted(site.all(".answer"), key=lambda answer: len(answer.text))
    roles = [[role.text for role in answer.find_elements(By.CSS_SELECTOR, ".role")] for answer in by_length]
    assert sorted(roles, key=len) == [["Assistant", "User"], ["Assistant", "User", "Assistant", "Tool"]]
    assert all("<b>4417</b>" in answer.text for answer in by_length)
    assert [ending.text for ending in site.all(".ending")] == ["A limit or a fault stopped this conversation (turns)."]


def test_code_and_arithmetic_read_as_they_were_written(site):
    written = ["2*3*4 = 24", "__init__", r"\d+\.\d+", ">>> 2**3**4"]
    site.open(tuple(written))
    assert sorted(view.text for view in site.all(".rendered")) == sorted(written)


def test_a_long_prompt_and_a_wide_table_can_be_read_and_a_reload_keeps_the_place(site):
    table = "| " + "Internationalisation | " * 6 + "\n|" + "---|" * 6 + "\n|" + " 1 |" * 6
    site.open((table, "No."), items=1, prompt="A line of background.\n" * 80 + "The question?")
    run = site.browser.execute_script
    assert run("const box = arguments[0]; return box.scrollHeight <= box.clientHeight", site.find("#conversation"))
    assert max(cell.size["height"] for cell in site.all(".rendered th")) < 40  # one line each
    is_phone = run("return innerWidth") < 600
    assert min(button.size["height"] for button in site.all(".head button")) >= (44 if is_phone else 30)

    run("document.querySelector('main').scrollTop = 900")
    site.wait(lambda: "900" in run("return sessionStorage.getItem('place')"))
    site.browser.refresh()
    site.wait(lambda: run("return document.querySelector('main').scrollTop") == 900)


def test_a_lead_sees_each_persons_items_and_the_disputes_and_can_exclude_someone(site):
    site.post(("a", "bb", "<i>c</i>"), items=3, votes=3)
    for person, sign in (("Bo", 1), ("Cy", 1), ("Di", -1)):
        site.vote_on_all(person, lambda answers, sign=sign: [4 + sign * min(3, len(text)) for text in answers])
    site.open_as_lead()
    figures = {name: (cells[1], cells[5]) for name, cells in site.people().items()}
    assert figures == {"Bo": ("3", "50% of 18"), "Cy": ("3", "50% of 18"), "Di": ("3", "0% of 18")}
    assert (len(site.all("section:first-child .dispute")), site.all("main i")) == (3, [])

    assert "3 vote(s) stop counting, and their items go to others" in site.decide(".person:last-child button", False)
    assert len(site.stored()) == 9
    site.decide(".person:last-child button")
    site.wait(lambda: site.all(".excluded"))
    assert (site.people()["Bo"][5], site.all("section:first-child .dispute"), len(site.stored())) == (
        "100% of 9",
        [],
        6,
    )
    assert site.find(".progress").text.startswith("0 of 3")
    assert (site.queue.next("Di"), site.queue.excluded_by_a_lead("bot")) == (None, ["Di"])
    site.decide(".excluded button")
    site.wait(lambda: not site.all(".excluded"))
    assert len(site.stored()) == 9


def test_a_closed_batch_still_shows_who_tied_everything_and_a_test_says_what_a_decision_costs(site):
    site.post(items=14)
    site.vote_on_all("Eve", lambda answers: [0] * 4)
    site.post(items=14, same_round=True)
    site.open_as_lead()
    assert (site.find(".progress").text[:6], site.find(".flag").text) == ("Closed", "Calls 14 of 14 items a tie")
    assert site.browser.execute_script(
        "const box = arguments[0]; return box.scrollWidth <= box.clientWidth", site.find(".scrolls")
    )

    site.post(purpose="gold", same_round=True)
    site.vote_on_all("Eve", lambda answers: [0, 1, 2, 3])
    site.open_as_lead()
    cost = site.decide(".person button", agree=False)
    assert all(text in cost for text in ("test: 4 vote(s)", "learn from: 14 vote(s)", "is not trained again"))
    assert "4 vote(s) on this test are then of no use" in site.decide(".release button")
    site.wait(lambda: site.queue.votes_on_test("bot", site.batch.round) == 0)


def test_both_pages_work_behind_a_tls_proxy_and_the_leads_link_outlasts_a_restart(running, tmp_path):
    running.post()
    with label_server(running.workspace.root) as again, tls_proxy(again.url, tmp_path) as address:
        running.browser.execute_cdp_cmd("Security.setIgnoreCertificateErrors", {"ignore": True})
        running.browser.get(f"{address}/")
        running.press("Ann", Keys.ENTER)
        running.wait(lambda: "needs its token" in running.find("#problem").text)
        running.browser.get("about:blank")
        running.browser.get(f"{address}/#token={TOKEN}")
        running.wait(lambda: running.all(".answer"))
        running.press("1", Keys.ENTER)
        running.wait_for("1 of 4")
        running.browser.get(f"{address}/lead.html#{running.lead_url.partition('#')[2]}")
        assert running.wait(running.people)["Ann"][1] == "1"


def test_a_labellers_token_does_not_open_the_leads_view(running):
    address = running.url.partition("#")[0] + "api/lead/overview"
    assert httpx.post(address, json={}, headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 401
