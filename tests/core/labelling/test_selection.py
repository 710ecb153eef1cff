import pytest

from rlhf_core.judges.base import Request
from rlhf_core.labelling.selection import closest_in_length, disagreement, most_worthwhile, proxy_gain
from tests.core.policy.training import Scoring


def test_disagreement_is_highest_where_models_contradict_each_other():
    requests = [Request("p", texts) for texts in (("sure", "no"), ("split", "no"), ("no", "no"))]
    committee = [Scoring({"sure": 9, "split": split, "no": 0}.get) for split in (9, -9)]
    worth = disagreement(requests, committee)
    assert worth == pytest.approx([0, 0.5, 0], abs=1e-3)
    assert most_worthwhile(requests, worth, 1) == [requests[1]]


def test_proxy_gain_is_measured_from_the_originals_answer():
    requests = [Request("p", ("aaaa", "aa")), Request("q", ("aaaaa", "aaaaa"))]
    assert proxy_gain(requests, ["a", "aaaaaa"], Scoring(len)) == [2, -1]


def test_balancing_keeps_different_answers_of_like_length():
    assert closest_in_length(["a", "bbbbbbbbb", "a", "cccccccc", "ddd", "e" * 40], 2) == ("bbbbbbbbb", "cccccccc")
    assert closest_in_length(["a"] * 4, 2) == ("a", "a")
