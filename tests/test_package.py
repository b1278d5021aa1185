import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT

# Released names stay for good, so add one only on purpose.
EXPORTS = {
    "perdure": """
        MAX_KV_VALUE_SIZE AccountLocked ActivityFailed ActorCrashed ActorSystem Call Cancel Client
        CompletionFences CompletionRejected ConflictingEffect Context Continue CorruptStore
        EffectsHandle EffectsSealed ErrorInfo Event ExecutorHost Fail Failure InvalidCheckpoint
        InvalidWorkflow NoResult NonRetryable NotWaiting Outcome Output PerdureError PostgresStore
        ProcessExecutor Progress PurgeConflict PurgeFailed PurgeJob PurgeOrder PurgeQueue
        PurgeReport PurgeState Queue RayExecutor RemoteExecutor ReservedKey Retry RetryAfter Run
        RunCancelled RunConflict RunEnded RunFailed RunInfo RunNotClosed RunNotFound RunStatus
        ScheduleInfo Skip Stats StepInfo StepMisuse StepStatus StorageError StoredValue Succeed
        SystemClosed TaskExecutor ThreadExecutor UnstorableValue ValueTooLarge WaitTimeout
        WorkerInfo Workflow activity connect current dashboard workflow
    """,
    "perdure.cli": "main",
    "perdure.django": "Backend",
    "perdure.pydantic_ai": "PerdureDurability",
    "perdure.testing": "SimulatedSystem context crash_actor",
}

# A module, an import that it must not make, and the contract that says so.
BAD_IMPORTS = [
    ("storage/table.py", "perdure.actors.protocol.calls", "Layers of runtime"),
    ("actors/engine.py", "perdure._base.generics", "Layers of runtime"),
    ("runtime/_os/forks.py", "perdure._inspect.outline", "Layers of runtime"),
    ("actors/core/clock.py", "perdure.actors.schedules.timetable", "Layers of actors"),
    ("storage/schema/graph.py", "perdure.storage.table", "Layers of storage"),
    ("actors/run/machine/plan.py", "time", "The state machines"),
    ("storage/schema/values.py", "os", "The state machines"),
    ("runtime/pydantic_ai/_inputs.py", "perdure._step.current", "The integrations"),
    ("runtime/_base/errors.py", "perdure._base.checks", "No import cycles"),
    ("runtime/_ui/wording.py", "perdure", "No import cycles"),
]


@pytest.mark.parametrize(("module", "imported", "contract"), BAD_IMPORTS)
def test_the_lint_refuses_an_import_that_breaks_a_contract(tmp_path, module, imported, contract):
    for layer in ("runtime", "actors", "storage"):
        shutil.copytree(ROOT / layer, tmp_path / layer, ignore=shutil.ignore_patterns("*.pyc"))
    with (tmp_path / module).open("a") as source:
        source.write(f"def hidden():\n    if TYPE_CHECKING:\n        import {imported}\n")
    lint = [ROOT / ".ci/lint-imports", Path(sys.executable).parent]
    result = subprocess.run(lint, cwd=tmp_path, capture_output=True, text=True)
    verdicts = [line for line in result.stdout.splitlines() if line.startswith(contract)]
    assert result.returncode == 1 and "BROKEN" in verdicts[0], result.stdout + result.stderr


def test_the_public_modules_are_just_these():
    names = [path.stem for path in (ROOT / "runtime").iterdir() if path.suffix in ("", ".py")]
    public = {f"perdure.{name}" for name in names if not name.startswith("_")}
    assert {"perdure", *public} == EXPORTS.keys()


@pytest.mark.parametrize("module", EXPORTS)
def test_the_public_names_are_just_these(hosts, module):
    output = hosts.run(f"""
        import {module} as module

        print(*(name for name in module.__all__ if hasattr(module, name)))
        print(len(module.__all__))
    """)
    *names, count = output.split()
    assert (names, int(count)) == (EXPORTS[module].split(), len(names))


def test_importing_is_light_and_changes_nothing_global(hosts):
    output = hosts.run("""
        import logging, signal, sys, threading

        def state():
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
            return handlers, logging.root.handlers[:], threading.active_count(), sys.excepthook

        before = state()
        import perdure

        heavy = "asyncio click cloudpickle cronsim lmdb opentelemetry pykka ray rich starlette"
        print(state() == before, [name for name in heavy.split() if name in sys.modules])
    """)
    assert output == "True []\n"


def test_the_wheel_holds_every_file_under_the_one_name(tmp_path):
    source = tmp_path / "source"
    wanted = {"pyproject.toml", "README.md", "runtime", "actors", "storage", "examples"}
    shutil.copytree(
        ROOT,
        source,
        ignore=lambda at, names: set(names) - wanted if at == str(ROOT) else {"__pycache__"},
    )
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, source], check=True, capture_output=True)

    [wheel] = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    homes = {"runtime": "perdure", "actors": "perdure/actors", "storage": "perdure/storage"}
    assert packed == {
        f"{home}/{path.relative_to(source / layer)}"
        for layer, home in homes.items()
        for path in (source / layer).rglob("*")
        if path.is_file()
    }


def test_ci_runs_every_test_file_once_on_the_main_python():
    targets = " ".join(re.findall(r"^make (.*)", (ROOT / ".ci/run").read_text(), re.M)).split()
    plan = subprocess.check_output(["make", "--dry-run", "ARGS=", *targets], cwd=ROOT, text=True)
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]

    def files_under(paths):
        return {file for file in files for path in paths if file.is_relative_to(ROOT / path)}

    files, ran = sorted(ROOT.glob("tests/**/test_*.py")), []
    for line in re.findall(r"\.venv/bin/python -m pytest(?!.*--on-postgres)(.*)", plan):
        words = line.split() + config["addopts"]
        named = [word for word in words if word.startswith("tests")]
        ignored = {word.removeprefix("--ignore=") for word in words if word.startswith("--ignore=")}
        ran += files_under(named or config["testpaths"]) - files_under(ignored - set(named))
    assert sorted(ran) == files
