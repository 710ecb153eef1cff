import pytest

from tests.operations import kills


@pytest.mark.long
def test_a_run_killed_at_random_moments_equals_an_unbroken_one(tmp_path):
    kills.check(tmp_path, kills=4, seed=0)
