import numpy as np
import pytest

from rlhf_core.data.logs.records import Feedback, Trace
from rlhf_core.data.logs.verdicts import verdicts_in
from rlhf_core.data.rows import Reading
from rlhf_core.evaluation.live import live_test, splits_in
from rlhf_core.evaluation.statistics.sequential import direction, evidence


def test_the_evidence_of_worked_counts():
    assert evidence([8, 20, 31, 60], [0, 5, 9, 40]) == pytest.approx([56.8, 48.5, 196, 1.78], rel=0.005)
    assert np.isfinite(evidence(100_000, 0))


def test_equal_versions_are_rarely_called_different_though_every_pair_is_looked_at():
    flips = np.random.default_rng(0).random((1000, 2000)) < 0.5
    assert 0.02 < np.mean([direction(run) != 0 for run in flips]) < 0.05


def traffic(seed, sessions, good, *, share=0.5, rated=(1, 1), fails=0.0, drift=0.0):
    """Sessions of one to three turns. Each has a mood, so that its ratings go together."""
    random = np.random.default_rng(seed)
    traces = []
    for session in range(sessions):
        is_new = int(random.random() < share)
        mood = good[is_new] + random.uniform(-0.2, 0.2) + drift * (session / sessions - 0.5)
        is_rated = random.random() < rated[is_new]
        for turn in range(random.integers(1, 4)):
            failed = bool(is_new and random.random() < fails)
            thumbs = (Feedback("rating", bool(random.random() < mood), True),) if is_rated and not failed else ()
            where = {"model": ("old", "new")[is_new], "session": f"s{session}", "time": 1 + session + 5 * turn}
            traces.append(Trace(f"{session}-{turn}", **where, failed=failed, feedback=thumbs))
    return traces


def looked_at(traces, share=0.5):
    verdicts = verdicts_in(traces, None, None, Reading("log"))
    return [live_test(split, verdicts) for split in splits_in(traces, "old", share)]


def test_equal_versions_with_an_uneven_split_and_drifting_users():
    runs = [traffic(seed, 300, (0.5, 0.5), share=0.2, drift=0.5) for seed in range(100)]
    assert sum(looked_at(traces, 0.2)[0].verdict != "undecided" for traces in runs) < 5


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"good": (0.45, 0.75)}, "better"),
        ({"good": (0.75, 0.45)}, "worse"),
    ],
)
def test_a_real_difference_is_found(options, verdict):
    (test,) = looked_at(traffic(0, 400, **options))
    assert (test.verdict, test.warnings) == (verdict, [])
    assert f"new is clearly {verdict} than old" in str(test)


def test_failures_are_named_and_decide_nothing():
    (test,) = looked_at(traffic(0, 2000, (0.7, 0.7), rated=(0.05, 0.05), fails=0.1))
    assert (test.verdict, "of the candidate's requests failed, but 0 of" in str(test)) == ("undecided", True)


def test_an_unfair_split_is_named():
    (test,) = looked_at(traffic(0, 600, (0.5, 0.5), rated=(0.8, 0.3)), share=0.1)
    assert ["was to get 10.0%" in test.warnings[0], "sessions are rated" in test.warnings[1]] == [True, True]


def test_versions_that_never_shared_the_traffic_are_not_tested():
    thumb = (Feedback("rating", True, True),)
    traces = [Trace(str(time), model="old" if time < 50 else "new", time=time, feedback=thumb) for time in range(1, 99)]
    assert looked_at(traces) == []
