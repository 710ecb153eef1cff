"""Setting judges against people, and against each other."""

import pytest

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.data.splits.unseen import UnseenVotes
from rlhf_core.evaluation.rewards.audit import audit_judge, audit_voting_models
from rlhf_core.evaluation.rewards.ranking import PairResult, rank_judges
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.judges.llm_settings import LLMJudge
from rlhf_core.judges.registry import load_judge
from rlhf_core.judges.stored_votes import StoredVotes
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.runtime.reporter import SILENT
from rlhf_core.stages.evaluate import also_judged_by, evaluate_judge
from tests import tiny
from tests.core.data.reading import read
from tests.core.judges.scripted import answers_in, scripted_server

LONG, SHORT = Response("good, at length", "new"), Response("brief", "old")
FIRST, SECOND, TIE = (0, 1), (1, 0), (0, 0)


def by_people(rankings):
    return [Comparison(f"p{n}", (LONG, SHORT), (Vote(ranks, "person", "Ann"),)) for n, ranks in enumerate(rankings)]


def test_a_worked_example_in_which_the_judge_likes_length_and_once_abstains():
    comparisons = by_people([FIRST, FIRST, SECOND, SECOND, TIE, FIRST])
    verdicts = [*([Vote(ranks, "model")] for ranks in (FIRST, TIE, FIRST, SECOND, FIRST)), []]
    audit = audit_judge(comparisons, verdicts, range(6))
    assert (audit.agreement.value, audit.agreement.count) == (pytest.approx(2 / 3), 3)
    assert (audit.agreement_with_ties, audit.votes, audit.longer.judge, audit.longer.people) == (0.4, 5, 0.75, 0.5)
    (rates,) = audit.win_rates
    assert (rates.a, rates.judge, rates.people, audit.by_people) == ("new", 0.7, 0.5, True)


def test_a_models_votes_meet_peoples_whichever_answer_each_file_has_first():
    swapped = [Comparison(f"p{n}", (SHORT, LONG), (Vote(SECOND, "model", "big", shown=(0, 1)),)) for n in range(4)]
    audit = audit_voting_models([*by_people([FIRST] * 3 + [SECOND]), *swapped], range(8))["big"]
    assert (audit.agreement.value, audit.first_shown.judge, audit.first_shown.people) == (0.75, 0, None)


def test_a_language_models_leaning_to_the_first_place_is_seen_behind_its_ties():
    def reply(question):
        return "Verdict: B" if "p0" in question and answers_in(question)[1] == LONG.text else "Verdict: A"

    with scripted_server() as server:
        server.reply = reply
        judge = load_judge(LLMJudge(model="m", base_url=server.url), JudgeContext(ModelCatalog(), tiny.cpu()))
        result = evaluate_judge(judge, "m", UnseenVotes(by_people([FIRST] * 4), ""), "votes", 0, SILENT)
    assert result.evidence.heldout.audit.first_shown.judge == 7 / 8


def test_gpt_4_agrees_with_people_on_mt_bench_as_published(reference_data):
    stored = StoredVotes(read(reference_data / "mt_bench/gpt4.parquet").records)
    votes = also_judged_by(stored, "gpt4", read(reference_data / "mt_bench/human.parquet").records)
    result = evaluate_judge(stored, "gpt4", votes, "human", 0, SILENT)
    assert "85.6%" in result.page.html().partition("The judge against")[2]
    gaps = [abs(rates.gap) for rates in result.evidence.heldout.audit.win_rates]
    assert (sum(gaps) / len(gaps), max(gaps)) == pytest.approx((0.08, 0.18), abs=0.015)


def test_pairing_tells_two_judges_apart_whose_own_intervals_overlap():
    def right_on(count, pairs=200):
        return {str(n): PairResult(n < count, n) for n in range(pairs)}

    best, other = rank_judges({"worse": right_on(140), "better": right_on(150, 220)})
    assert (best.name, best.accuracy.value, best.accuracy.count, other.behind) == ("better", 0.75, 200, 0.05)
    assert other.accuracy.high > best.accuracy.low and 0.01 < other.behind_interval[0] < 0.05
