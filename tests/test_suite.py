"""The rules of this test suite."""

import os
import subprocess
import sys

import pytest

from tests import ROOT


@pytest.mark.long
def test_a_test_that_skips_fails_ci(tmp_path):
    (tmp_path / "test_skips.py").write_text("import pytest\ndef test_it(): pytest.skip('no such program')")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"CI": "true"}, capture_output=True, text=True)
    assert done.returncode == 1 and "No test may skip in CI" in done.stdout
