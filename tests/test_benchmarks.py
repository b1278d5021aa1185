"""The benchmark harness works and reports truly. How fast anything is plays no part here."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def importable_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def bench(directory, *arguments):
    command = [sys.executable, "-m", "benchmarks", "--dir", directory, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def row(output, title):
    line = next(line for line in output.splitlines() if title in line)
    return [cell.strip().replace("\N{MULTIPLICATION SIGN}", "x") for cell in line.split("|")[2:-1]]


def saved(directory, name="saved.json", machine="a machine; Python", **rounds):
    results = {
        "command": "make bench",
        "machine": machine,
        "engines": ["perdure", "dbos-sqlite", "huey"],
        "quick": False,
        "rounds": rounds,
    }
    (directory / name).write_text(json.dumps(results))
    return directory / name


def side_by_side(metric, ours, dbos, huey):
    return {"perdure": {metric: ours}, "dbos-sqlite": {metric: dbos}, "huey": {metric: huey}}


def test_a_quick_run_measures_perdure_and_writes_json_and_a_chart(tmp_path):
    workloads = ["bulk", "fan-out", "recovery", "cold-start", "footprint", "finding", "slow-disk"]
    done = bench(tmp_path, "--quick", "--engines", "perdure", "--workloads", *workloads)

    assert done.returncode == 0, done.stderr
    rounds = json.loads((tmp_path / "benchmarks.json").read_text())["rounds"]
    assert list(rounds) == ["disk", *workloads]
    assert rounds["bulk"][0]["perdure"]["rate"] > 0
    assert rounds["footprint"][0]["perdure"]["bytes"] > 100  # none of it left in the journal
    chart = ElementTree.parse(tmp_path / "benchmarks.svg").getroot()
    assert list(chart.itertext()).count("Perdure") == 4
    assert sorted(file.name for file in tmp_path.iterdir()) == ["benchmarks.json", "benchmarks.svg"]


def test_a_quick_run_measures_fairness_and_a_backlog(tmp_path):
    done = bench(tmp_path, "--quick", "-e", "perdure", "-w", "fairness", "backlog-workers")

    assert done.returncode == 0, done.stderr
    rounds = json.loads((tmp_path / "benchmarks.json").read_text())["rounds"]
    assert rounds["fairness"][0]["perdure"]["behind"] >= 30  # what its steps sleep
    assert rounds["backlog-workers"][0]["perdure"]["loaded"] == 500


def test_a_wrong_result_fails_the_measurement(tmp_path, monkeypatch):
    from benchmarks.engines.on_perdure import Perdure
    from benchmarks.tasks.throughput import bulk
    from benchmarks.trial import Trial

    monkeypatch.setattr(Perdure, "result", lambda self, run: run.result() + 1)
    with pytest.raises(AssertionError, match=r"a result is \[4, 5"):
        bulk(Trial("perdure", 2, tmp_path))


def test_a_failed_measurement_is_listed_and_the_others_are_still_taken(tmp_path):
    done = bench(tmp_path, "--quick", "-e", "perdure", "-w", "bulk", "chain", "--under", "false")

    assert done.returncode == 1
    assert "- round 1, bulk, perdure\n- round 1, chain, perdure" in done.stdout
    assert row(done.stdout, "one page")[0].endswith("syncs/s")


def test_leads_are_taken_within_each_round_and_judged_by_their_median(tmp_path):
    chain = [side_by_side("rate", *rates) for rates in [(8, 2, 16), (10, 5, 20), (30, 6, 60)]]
    latency = [side_by_side("ms", 1, 3, 2)]
    report = bench(tmp_path, "--load", saved(tmp_path, chain=chain, latency=latency)).stdout

    assert row(report, "A chain")[1] == "10 ±110%"
    assert row(report, "A chain")[4:] == ["4x ±38%; target 3x met", "0.5x; target 1x **missed**"]
    assert row(report, "One step")[4:] == ["3x; target 4x **missed**", "2x; target 1x met"]


def test_a_cost_that_grows_with_size_misses_its_target(tmp_path):
    rounds = {
        "scale-runs": [{"small": {"rate": 100}, "large": {"rate": 50}}],
        "scale-loop": [{"small": {"rate": 100}, "large": {"rate": 80}}],
    }
    report = bench(tmp_path, "--load", saved(tmp_path, **rounds)).stdout

    assert row(report, "20,000 runs") == ["2x", "at most 1.5x", "**missed**"]
    assert row(report, "rounds of a loop") == ["1.25x", "at most 1.5x", "met"]


def test_parts_of_a_run_are_reported_as_one_unless_their_machines_differ(tmp_path):
    first = saved(tmp_path, "first.json", chain=[side_by_side("rate", 8, 2, 16)])
    later = {"chain": [side_by_side("rate", 12, 2, 16)], "latency": [side_by_side("ms", 1, 3, 2)]}
    second = saved(tmp_path, "second.json", "a machine; Python, PostgreSQL", **later)
    report = bench(tmp_path, "--load", first, second).stdout

    assert "a machine; Python, PostgreSQL." in report
    assert (row(report, "A chain")[1], row(report, "One step")[1]) == ("10 ±20%", "1")

    refused = bench(tmp_path, "--load", first, saved(tmp_path, machine="another; Python"))
    assert refused.returncode == 1
    assert "different machines" in refused.stderr


def test_part_of_a_run_is_not_published(tmp_path):
    page = (ROOT / "docs/benchmarks.md").read_bytes()
    done = bench(tmp_path, "--load", saved(tmp_path, chain=[]), "--publish")

    assert done.returncode == 1
    assert "not published" in done.stderr
    assert (ROOT / "docs/benchmarks.md").read_bytes() == page


def test_publishing_replaces_the_results_and_keeps_the_rest_of_the_page(tmp_path):
    from benchmarks.report import BEGIN, END, replace_results

    page = tmp_path / "page.md"
    original = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
    page.write_text(original, encoding="utf-8")
    replace_results(page, "old figures")
    replace_results(page, "new figures")

    before, after = original.split(BEGIN)[0], original.split(END)[1]
    assert page.read_text(encoding="utf-8") == f"{before}{BEGIN}\nnew figures\n{END}{after}"


def test_the_dashboard_is_timed_apart_from_its_host_and_inside_it(tmp_path):
    sizes = "--runs", "600", "--items", "60", "--rounds", "1"
    command = [sys.executable, "-m", "benchmarks.dashboard", "--dir", tmp_path, *sizes]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [line] = [line for line in done.stdout.splitlines() if line.startswith("| Then their history")]
    assert len([int(cell.replace(",", "")) for cell in line.split("|")[2:-1]]) == 6
