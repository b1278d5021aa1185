import ast
import itertools
import re
import sys

import pytest

import perdure
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE = [path for top in ("storage", "actors", "runtime") for path in (ROOT / top).rglob("*.py")]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run_examples(page, hosts, folder):
    """One that begins with a file's name, as a comment, is saved for the later ones to import."""
    examples = code_of(page)
    assert examples
    for example in examples:
        if named := re.match(r"# (\w+\.py)\n", example):
            (folder / named[1]).write_text(example)
        else:
            hosts.run(example)


def test_the_readme_example_runs_and_runs_again(hosts):
    [example] = code_of("README.md")
    assert [hosts.run(example) for _ in range(2)] == ["shipped to 1 Main St\n"] * 2


@pytest.mark.parametrize(
    "page",
    [
        "changing-code",
        "concepts",
        "dashboard",
        "deploying",
        "fairness",
        "finding",
        "functions",
        "graphs",
        "migrating",
        "purging",
        "queues",
        "repairing",
        "schedules",
        "telemetry",
    ],
)
def test_the_examples_of_a_page_run(hosts, tmp_path, page):
    run_examples(f"docs/{page}.md", hosts, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", text.lower(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_each_guarantee_names_tests_that_exist():
    sections = (ROOT / "docs/guarantees.md").read_text().split("\n## G")[1:]
    named = [re.findall(r"`(\S+\.py)::(\w+)`", section) for section in sections]
    assert len(named) == 8 and all(named)
    for file, test in itertools.chain(*named):
        assert f"def {test}(" in (ROOT / "tests" / file).read_text()


def definitions():
    """Each name that the source defines: bare, and as `Class.member` or `module.member`."""
    for path in SOURCE:
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef):
                owner = getattr(node, "name", path.stem)
                for member in node.body:
                    targets = getattr(member, "targets", [getattr(member, "target", member)])
                    for target in targets:
                        name = getattr(target, "name", None) or getattr(target, "id", "")
                        yield from (name, f"{owner}.{name}")
            elif isinstance(node, ast.arg):
                yield node.arg


def test_every_name_and_path_in_the_architecture_exists():
    page = re.sub(r"```.*?```", "", (ROOT / "docs/architecture.md").read_text(), flags=re.S)
    names = {text for text in re.findall(r"`([^`]+)`", page) if re.fullmatch(r"[\w./]+", text)}
    known = {*definitions(), *(path.name for path in SOURCE)}
    known |= {"perdure", "perdure.__all__", "perdure.actors", "perdure.storage", "perdure.testing"}
    known |= {"perdure.cli"}
    assert "Engine.turn" in names
    assert {name for name in names - known if not (ROOT / name).exists()} == set()


def test_every_public_name_is_in_the_reference():
    parts = re.findall(r"<!-- docstrings: (.*) -->", (ROOT / "docs/api.md").read_text())
    assert set(perdure.__all__) - set(" ".join(parts).split()) == {"MAX_KV_VALUE_SIZE"}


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
