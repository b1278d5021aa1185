import itertools
import re
import sys

import pytest

import perdure
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def test_the_readme_example_runs_and_runs_again(hosts):
    [example] = code_of("README.md")
    assert [hosts.run(example) for _ in range(2)] == ["shipped to 1 Main St\n"] * 2


@pytest.mark.parametrize(
    "page", ["concepts", "dashboard", "deploying", "durable-code", "purging", "telemetry"]
)
def test_the_examples_of_a_page_run(hosts, page):
    examples = code_of(f"docs/{page}.md")
    assert examples
    for example in examples:
        hosts.run(example)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_guarantee_names_tests_that_exist():
    sections = (ROOT / "docs/guarantees.md").read_text().split("\n## G")[1:]
    named = [re.findall(r"`(\S+\.py)::(\w+)`", section) for section in sections]
    assert len(named) == 8 and all(named)
    for file, test in itertools.chain(*named):
        assert f"def {test}(" in (ROOT / "tests" / file).read_text()


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/executors.md").read_text()
    assert [name for name in perdure.__all__ if not re.search(rf"\b{name}\b", reference)] == []


def test_the_demo_passes_its_own_checks(hosts, tmp_path):
    folder = tmp_path / "texts"
    folder.mkdir()
    for number in range(200):
        (folder / f"{number}.txt").write_text("durable work " * 500)
    demo = hosts.launch(sys.executable, ROOT / "examples/index_files.py", folder)
    output, _ = demo.communicate(timeout=90)
    assert demo.returncode == 0, output
    assert "each of 200 files has one index entry" in output
    assert "durable (100000)" in output
