import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

SAMPLE = Path(__file__).with_name("sample.py")


def test_mypy_refuses_each_mistake_in_the_sample_and_infers_the_rest():
    pytest.importorskip("mypy")
    subprocess.run(["make", "--silent", ".typing"], cwd=ROOT, check=True)  # mypy's search path
    command = [sys.executable, "-m", "mypy", "--no-error-summary", SAMPLE]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    report = checked.stdout + checked.stderr
    refused = re.findall(r"^.*?(\w+\.py):(\d+): error:", report, re.M)
    lines = enumerate(SAMPLE.read_text().splitlines(), 1)
    marked = {(SAMPLE.name, str(number)) for number, line in lines if line.endswith("# error")}
    assert marked and set(refused) == marked, report
