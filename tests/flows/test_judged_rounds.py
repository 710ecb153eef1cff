"""Whole rounds labelled by people, in a real browser, and by a language model."""

import subprocess

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from rlhf_core.data.in_memory import comparisons_frame
from rlhf_pipeline.artifacts.versions.data import imported_by_hand, load_comparisons
from tests import tiny
from tests.browser import chromium
from tests.core.judges.scripted import scripted_server
from tests.core.judges.test_hosted import NO_QUOTA, ONE_OFF_FAULTS
from tests.core.labelling.test_people import label_server

QUICK = {"steps": 2, "batch_size": 8, "max_new_tokens": 6}
MARKUP = "<img src=x onerror=document.title='hacked'><b>bold</b>"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def answers(self):
        return [
            view.get_property("textContent") for view in self.browser.find_elements(By.CSS_SELECTOR, ".answer .text")
        ]

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def wait_for(self, progress):
        WebDriverWait(self.browser, 30, 0.05).until(lambda _: progress in self.find("#progress").text)

    def rank_by_length(self):
        answers = self.answers()
        self.press(*(str(index + 1) for index in sorted(range(len(answers)), key=lambda i: -len(answers[i]))))
        self.press(Keys.ENTER)


@pytest.mark.long
def test_people_label_a_batch_and_decide_the_promotion(rlhf, tmp_path):
    collect = {"prompts": 8, "responses": 3, "judge": {"kind": "human", "rubric": MARKUP}}
    sections = {"collect": collect, "optimize": QUICK, "gold": {"prompts": 4}, "reward": {"gate": {"enabled": False}}}
    recipe = tiny.write_project(tmp_path, name="people", **sections)
    tiny.save(tmp_path / "policy", tiny.model(initializer_range=0.05), tiny.tokenizer([*tiny.WORDS[:-1], MARKUP]))
    (tmp_path / "prompts.txt").write_text("\n".join(f"{text} <i>{n}</i>" for n, text in enumerate(tiny.prompts(60))))
    waiting = rlhf("run", recipe, "--json", code=4)
    assert (waiting.json["rounds"][0]["outcome"], "rlhf label" in waiting.err) == ("waiting_for_labels", True)

    with label_server(rlhf.workspace.root, "people") as server, chromium() as browser:
        browser.get(server.url)
        page = Page(browser)
        page.press("labeller 1", Keys.ENTER)
        page.wait_for("0 of 8")
        first = page.answers()
        page.press("t", Keys.ENTER)
        page.wait_for("1 of 8")
        page.press("u")
        WebDriverWait(browser, 30).until(lambda _: page.find("#notice").text)
        assert page.answers() == first
        page.press(Keys.BACKSPACE, "2")  # the tie has come back with the item, and is cleared
        ActionChains(browser).key_down(Keys.SHIFT).send_keys("3").key_up(Keys.SHIFT).perform()
        page.press("w", "r", "uses 1 rule", Keys.ENTER)
        WebDriverWait(browser, 30).until(lambda _: not page.find("#notice").text)
        page.press("s")
        page.wait_for("2 of 8")
        for done in range(3, 9):
            assert not browser.find_elements(By.CSS_SELECTOR, "main img, main b, main i")
            assert "policy" not in page.find("body").text and page.find("#rubric").text == MARKUP
            page.rank_by_length()
            page.wait_for(f"{done} of 8")
        assert "All labelled" in page.find("#finished").text

        (entry,) = rlhf("run", recipe, "--json", code=4).json["rounds"]  # trained, and now waiting for the test's votes
        page.wait_for("0 of 4")
        for done in range(1, 5):
            page.find(".answer:nth-child(1) button").click()
            page.find(".answer:nth-child(2) button").click()
            page.press(Keys.ENTER)
            page.wait_for(f"{done} of 4")
        assert browser.title != "hacked"

    (finished,) = rlhf("run", recipe, "--json").json["rounds"]
    assert (finished["finished"], finished["policy"], finished["win_rate"]) == (True, entry["policy"], 0.5)
    comparisons = load_comparisons(rlhf.registry, finished["preferences"])
    assert len(comparisons) == 7 and any(MARKUP in text for c in comparisons for text in c.texts)
    for comparison in comparisons:
        (vote,) = comparison.votes
        assert (vote.voter_kind, vote.voter) == ("person", "labeller 1")
        if vote.reason:
            assert (vote.reason, vote.strength, [vote.ranks[i] for i in vote.shown]) == ("uses 1 rule", 2, [1, 0, 0])
        else:
            assert len(comparison.texts[vote.ranks.index(0)].lstrip()) == max(len(t.lstrip()) for t in comparison.texts)


@pytest.mark.long
def test_a_language_model_labels_and_is_gold_within_its_cap(rlhf, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", key := "sk-not-a-real-key-0123456789")
    with scripted_server() as server:
        judge = {"kind": "llm", "model": "judge", "base_url": server.url, "api_key_env": "JUDGE_KEY", "max_calls": 100}
        collect = {"prompts": 500, "responses": 2, "judge": judge}
        gold = {"prompts": 32, "every": 8, "guards": {"max_unfinished_increase": None}}
        recipe = tiny.write_project(tmp_path, name="llm", collect=collect, gold=gold)
        server.faults = [NO_QUOTA]
        refusal = rlhf("run", recipe, code=2).err
        assert "out of credit" in refusal and "Sample the starting policy" not in refusal
        server.seen.clear()
        assert "Gold may take 128 calls" in rlhf("run", recipe, code=2).err
        server.faults = list(ONE_OFF_FAULTS.values())
        done = rlhf("run", recipe, "--set", "collect.judge.max_calls=728", "--json")
    (entry,) = done.json["rounds"]
    assert entry["win_rate"] > 0.6 and 600 < len(server.seen) <= 728
    assert "covers 300 prompts" in done.err and "both orders agree on 100%" in done.err
    assert list(rlhf.registry.get(entry["preferences"]).origin.details["voters"]) == ["model"]
    # In another process: closing an SQLite file in this one would drop the locks of its open connections.
    found = subprocess.run(["grep", "-rlF", key, rlhf.workspace.root], capture_output=True)
    assert key not in done.err + done.out and (found.returncode, found.stdout) == (1, b"")


@pytest.fixture(scope="module")
def after_one_round(rlhf, tmp_path_factory):
    collect = {"prompts": 100, "judge": {"kind": "function", "function": "judge.py:score"}}
    recipe = tiny.write_project(tmp_path_factory.mktemp("chosen"), name="chosen", collect=collect, optimize=QUICK)
    rlhf("run", recipe)
    return recipe


@pytest.mark.long
@pytest.mark.parametrize("option", ["choose=disagreement", "choose=proxy_gain", "balance_lengths=true"])
def test_choosing_what_to_ask_keeps_the_budget(rlhf, after_one_round, option):
    rlhf("collect", after_one_round, "--set", f"collect.{option}")
    batch = rlhf.registry.get("chosen+collected/preferences@latest")
    assert (batch.origin.details["round"], batch.origin.details["votes"]) == (2, 100)
    assert batch.origin.inputs.get("adviser_1") == ("chosen/reward:1" if "choose" in option else None)


def test_a_mapped_file_goes_in_by_flag_or_recipe_and_out_again(rlhf, tmp_path):
    rows = [f"{prompt}; bad; good;1" for prompt in tiny.prompts(40)]
    (file := tmp_path / "votes.csv").write_text("\n".join(["Frage;Links;Rechts;Wahl", *rows]))
    columns = {"prompt": "Frage", "response_a": "Links", "response_b": "Rechts", "winner": "Wahl"}
    flags = [part for role, name in columns.items() for part in ("--column", f"{role}={name}")]
    assert "--winner-values" in rlhf("data", "check", file, *flags, code=2).err
    rlhf("data", "import", file, "--name", "mapped", *flags, "--winner-values", "1=a")
    flags += ["--winner-values", "-1=a,1=b"]
    assert rlhf("data", "check", file, *flags, "--json").json["longer_wins"] == 1
    ref = rlhf("data", "import", file, "--name", "mapped", *flags, "--json").json["ref"]
    assert imported_by_hand(rlhf.registry, "mapped") == [ref] == ["mapped/preferences:2"]
    assert rlhf("data", "export", ref, tmp_path / "out.jsonl", "--json").json["rows"] == 40
    assert "exists" in rlhf("data", "export", ref, tmp_path / "out.jsonl", code=2).err

    sources = [{"source": "votes.csv", "columns": columns, "winner_values": {1: "b"}}]
    recipe = tiny.write_project(
        tmp_path, name="by-recipe", collect=None, preferences={"sources": sources}, optimize=QUICK
    )
    rlhf("train-reward", recipe)
    by_recipe, by_flag = (load_comparisons(rlhf.registry, one) for one in ("by-recipe/preferences:1", ref))
    assert comparisons_frame(by_recipe).equals(comparisons_frame(by_flag))
