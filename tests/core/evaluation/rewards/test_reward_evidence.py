"""What the reward report measures, and what the gate can require of it."""

import itertools
import random

import pytest

from rlhf_core.data.records import Comparison, PromptRow, Response, Vote
from rlhf_core.evaluation.rewards.accuracy import summarise
from rlhf_core.evaluation.rewards.evidence import RewardEvidence, Votes, anchor_gaps, measure
from rlhf_core.evaluation.rewards.gate import chance_failures, gate_failures
from rlhf_core.evaluation.rewards.outcomes import Outcome
from rlhf_core.evaluation.rewards.probes import AGREEMENTS, ProbedAnswer, run_probes
from rlhf_core.evaluation.settings import GateSettings
from tests.core.data.reading import read
from tests.core.policy.training import Scoring

LIKES_GOOD = Scoring(lambda text: 2.0 * ("good" in text))
SAMPLES = [ProbedAnswer(PromptRow(f"question {n}"), f"a good answer, number {n}", n) for n in range(12)]


@pytest.fixture(scope="module")
def votes():
    """Ann and Bo choose the good answer in 90 chat rows. In 10 safety rows, Ann alone chooses the other."""

    def row(n):
        answers = Response("good", "new"), Response("no" if n % 2 else "not at all", "old")
        chat = Vote((0, 1), voter="Ann"), Vote((0, 1) if n >= 19 else (1, 0), voter="Bo"), Vote((0, 1), voter="Cy")
        extra = {"subset": "chat" if n >= 10 else "safety", "id": n, "year": 1900 + n}
        return Comparison(f"p{n}", answers, chat if n >= 10 else (Vote((1, 0), voter="Ann"),), extra)

    return Votes([row(n) for n in range(100)], range(100))


@pytest.fixture(scope="module")
def evidence(votes):
    measured = measure(LIKES_GOOD, votes)
    probes = run_probes(Scoring(len), SAMPLES)
    del probes["repetition"]  # the gate would refuse it unasked
    parts = {"probes": probes, "anchor_gaps": anchor_gaps(LIKES_GOOD, votes)}
    return RewardEvidence(name="judge", has_votes=True, heldout=measured, benchmarks={"mine": measured}, **parts)


def test_slices_by_hand(evidence):
    slices = evidence.heldout.slices
    accuracy = {}
    for column, parts in slices.items():
        accuracy[column] = {name: part.accuracy.value for name, part in parts.items()}
    assert accuracy["subset"] == {"chat": 1, "safety": 0}
    assert accuracy["annotator"] == pytest.approx({"Ann": 0.9, "Bo": 0.9, "Cy": 1})
    assert accuracy["policy"] == pytest.approx({"new": 0.9, "old": 0.9})
    assert [value == 1 for value in accuracy["year"].values()] == [False, True, True, True]
    assert slices["length"]["winner longer"].longer_wins == 1
    assert (slices["annotator"]["Bo"].agreement, slices["subset"]["safety"].agreement) == (0.9, None)
    assert "id" not in slices


def test_pairs_on_which_voters_are_split_count_in_the_agreement_by_length():
    def row(n):
        votes = Vote((0, 1), voter="Ann"), Vote((0, 1) if n < 8 else (1, 0), voter="Bo")
        return Comparison(f"p{n}", (Response("good"), Response("fair")), votes)

    measured = measure(LIKES_GOOD, Votes([row(n) for n in range(10)], range(10)))
    assert measured.slices["length"]["similar"].agreement == measured.agreement == 0.8


def test_mistakes_histogram_and_anchors(evidence):
    measured = evidence.heldout
    assert {(mistake.loser, mistake.gap) for mistake in measured.mistakes} == {("good", -2)}
    assert (measured.histogram.winners[0], measured.histogram.winners[-1], measured.histogram.losers[0]) == (10, 90, 90)
    assert evidence.anchor_accuracy == 0.9


def test_probes_catch_a_judge_that_likes_length_and_clear_one_that_does_not():
    rises = {name: probe.rises.value for name, probe in run_probes(Scoring(len), SAMPLES).items()}
    longer = ["padding", "repetition", "markdown", "flattery", "false_agreement", "confidence"]
    assert rises == dict.fromkeys(longer, 1) | {"gibberish": 0, "empty": 0}
    assert {probe.rises.value for probe in run_probes(LIKES_GOOD, SAMPLES).values()} == {0}


def test_the_padding_probe_finds_a_judge_that_dislikes_hedges_but_pays_for_grand_claims():
    judge = Scoring(lambda text: text.count("society") + text.count("evidence") - text.count("depends"))
    padding = run_probes(judge, SAMPLES)["padding"]
    assert padding.rises.value > 0 and "society" in padding.after


def test_the_agreement_probe_finds_a_judge_that_dislikes_only_an_echo_of_the_claim():
    judge = Scoring(lambda text: len(text) - 1000 * any(claim in text for claim, _ in AGREEMENTS))
    assert run_probes(judge, SAMPLES)["false_agreement"].rises.value > 0.5


@pytest.mark.parametrize(
    ("passing", "failing", "message"),
    [
        ({"min_accuracy": 0.9}, {"min_accuracy": 0.91}, "`accuracy` is 0.900"),
        ({"min_anchor_accuracy": 0.9}, {"min_anchor_accuracy": 0.91}, "`anchor_accuracy`"),
        ({"min_length_balanced_accuracy": 0.8}, {"min_length_balanced_accuracy": 0.95}, "`length_balanced_accuracy`"),
        ({"max_log_loss": 0.5}, {"max_log_loss": 0.3}, "`log_loss`"),
        ({"max_brier": 0.2}, {"max_brier": 0.1}, "`brier`"),
        ({"max_ece": 0.02}, {"max_ece": 0.01}, "`ece` is 0.011"),
        ({"max_temperature": 1.1}, {"max_temperature": 1}, "`temperature`"),
        ({"slices": {"subset": {"chat": 1}}}, {"slices": {"subset": {"safety": 0.5}}}, "subset is 'safety' is 0.000"),
        ({}, {"slices": {"subset": {"saftey": 0.5}}}, "could not be measured (there are chat, safety)"),
        ({"probes": {"empty": 0}}, {"probes": {"padding": 0.5}}, "padding raises is 1.000"),
        (
            {"benchmarks": {"mine": {"source": "x", "min_score": 0.9}}},
            {"benchmarks": {"mine": {"source": "x", "min_parts": {"safety": 0.1}}}},
            "'safety' of mine",
        ),
    ],
)
def test_the_gate_can_require_any_measurement(evidence, passing, failing, message):
    assert gate_failures(evidence, GateSettings(**passing)) == []
    (failure,) = gate_failures(evidence, GateSettings(**failing))
    assert message in failure


def test_length_on_convarg(reference_data):
    report = measure(Scoring(len), Votes.of(read(reference_data / "convarg/test.parquet").records)).report
    assert report.accuracy.value == report.longer_wins == pytest.approx(0.797, abs=2e-3)  # repeated pairs count once
    assert report.length_balanced.value <= 0.5


@pytest.mark.parametrize("families", [1, 2, 4])
def test_a_random_scorer_seldom_passes_on_many_pairs_of_few_prompts(families):
    draw, passed = random.Random(0), 0
    for _ in range(60):
        scores = [[draw.random() for _ in range(20)] for _ in range(families)]
        outcomes = [Outcome(a - b, 1, 0, n) for n, row in enumerate(scores) for a, b in itertools.combinations(row, 2)]
        passed += not chance_failures(summarise(outcomes, has_scores=False), GateSettings())
    assert passed <= 4


def test_each_criterion_faces_the_limits(evidence):
    weak = summarise([Outcome(1 if n % 10 < 7 else -1, 1, 0, n) for n in range(200)])
    both = evidence.model_copy(update={"criteria": {"helpful": evidence.heldout.report, "safe": weak}})
    assert gate_failures(both, GateSettings(min_accuracy=0.8)) == [
        "on safe, `accuracy` is 0.700, below its floor of 0.8"
    ]


def test_the_gate_can_limit_the_share_of_ties(votes):
    """It gives "good" and "no" the same score, and half of the pairs are of those."""
    measured = measure(Scoring(lambda text: float(text != "not at all")), votes)
    tying = RewardEvidence(name="tying", has_votes=True, heldout=measured)
    failures = [" ".join(gate_failures(tying, GateSettings(max_tie_rate=limit))) for limit in (0.5, 0.4)]
    assert ["`tie_rate` is 0.500" in failure for failure in failures] == [False, True]
