import pytest

from rlhf_core.policy.algorithms.sft import SFT
from rlhf_core.policy.settings import SftSettings
from tests import tiny
from tests.core.policy.training import make_ppo


def fine_tuning(**keys):
    policy = tiny.policy(trainable=True)
    return SFT(policy, SftSettings(**keys).as_optimisation(1), 0, [policy.exchange("a film", " good")])


@pytest.mark.parametrize("make", [fine_tuning, lambda **keys: make_ppo(algorithm="rloo", **keys)])
def test_adams_eps_damps_the_first_step_as_its_formula_says(make):
    """The step is rate·g / (|g| + ε): the whole rate for a tiny ε, and at most rate / ε for a clipped gradient."""
    moves = []
    for eps in (1e-12, 100):
        method = make(adam_eps=eps, learning_rate=0.01)
        method.step(1)
        pairs = zip(method.policy.model.parameters(), tiny.model().parameters(), strict=True)
        moves.append(max(float((after - before).abs().max().detach()) for after, before in pairs))
    assert moves[0] == pytest.approx(0.01, rel=1e-3) and 0 < moves[1] < 0.01 / 100
