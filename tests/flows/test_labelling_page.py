"""The labelling page and the lead's view in a real browser, at a desktop's width and at a phone's."""

import itertools
import re

import httpx
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from rlhf_core.judges.base import Request
from rlhf_core.judges.settings import HumanJudge
from rlhf_core.labelling.queue import Batch, LabelQueue, item_key
from rlhf_pipeline.artifacts.store.workspace import Workspace
from tests.browser import chromium, take_picture
from tests.core.labelling.test_people import label_server
from tests.core.models.test_chat_templates import TOOL_USE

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

    def __init__(self, queue, server, browser):
        self.queue = queue
        self.browser = browser
        self.url = server.url
        self.lead_url = re.search(r"http://\S+", server.stderr.readline())[0]

    def post(self, answers=FOUR, items=4, purpose="collect", prompt=None, **settings):
        self.batch = Batch("bot", next(ROUNDS), purpose)
        requests = [Request(prompt or f"Question {number}", answers) for number in range(items)]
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
        button = self.find(f"[aria-label='Answer {answer}: {place}']")
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", button)
        button.click()

    def shown(self):
        return [view.text for view in self.all(".head [aria-pressed=true], .head .implied")]

    def stored(self):
        """The ranks of each vote, in the order in which the answers were shown."""
        votes = [vote for comparison in self.queue.labelled(self.batch).values() for vote in comparison.votes]
        return [[vote.ranks[index] for index in vote.shown] for vote in votes]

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
            yield Site(queue, server, browser)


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


def test_a_double_click_skips_or_undoes_one_item_and_an_undo_brings_the_ranking_back(site):
    site.open()
    for done in (1, 2):
        site.press("21", Keys.ENTER)
        site.wait_for(f"{done} of 4")
    site.double_click("#undo")
    assert (len(site.stored()), site.shown()) == (1, ["2nd", "Best", "3rd", "3rd"])
    site.double_click("#skip")
    site.wait_for("2 of 4")
    assert len(site.queue.history("Ann")) == 2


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


def test_a_lead_sees_each_persons_items_and_the_disputes_and_can_exclude_someone(site):
    site.post(("a", "bb", "<i>c</i>"), items=3, votes=3)
    for person, sign in (("Bo", 1), ("Cy", 1), ("Di", -1)):
        while item := site.queue.next(person):
            by_length = sorted(item.answers, key=lambda text: sign * len(text))
            site.queue.mark(item.id, person, [by_length.index(text) for text in item.answers])

    def people():
        script = "return [...document.querySelectorAll('.person')].map(row => [...row.cells].map(c => c.textContent))"
        return {name: (items, agreement) for name, items, _, _, agreement, _ in site.browser.execute_script(script)}

    site.browser.get("about:blank")
    site.browser.get(site.lead_url)
    assert site.wait(people) == {"Bo": ("3", "50%"), "Cy": ("3", "50%"), "Di": ("3", "0%")}
    assert (len(site.all(".dispute")), site.all("main i")) == (3, [])

    site.all(".person button")[2].click()
    site.wait(lambda: site.all(".excluded"))
    assert (people()["Bo"], site.all(".dispute"), len(site.stored())) == (("3", "100%"), [], 6)
    assert site.find(".progress").text.startswith("0 of 3")
    assert (site.queue.next("Di"), site.queue.excluded_by_a_lead("bot")) == (None, ["Di"])
    site.find(".excluded button").click()
    site.wait(lambda: not site.all(".excluded"))
    assert len(site.stored()) == 9


def test_a_labellers_token_does_not_open_the_leads_view(running):
    address = running.url.partition("#")[0] + "api/lead/overview"
    assert httpx.post(address, json={}, headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 401
