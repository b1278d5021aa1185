import ast
import shutil
import subprocess
import sys
import zipfile

import pytest

import perdure.testing
from tests.support import ROOT

# Released names stay for good, so add one only on purpose.
EXPORTS = """
    MAX_KV_VALUE_SIZE AccountLocked ActorCrashed ActorSystem Cancel Client CompletionFences
    CompletionRejected ConflictingEffect Context Continue CorruptStore EffectsHandle EffectsSealed
    ErrorInfo Event ExecutorHost Fail Failure InvalidCheckpoint InvalidWorkflow NoResult
    NonRetryable NotWaiting Outcome Output PerdureError ProcessExecutor Progress PurgeConflict
    PurgeFailed PurgeJob PurgeOrder PurgeQueue PurgeReport PurgeState Queue RayExecutor
    RemoteExecutor ReservedKey Retry RetryAfter Run RunCancelled RunConflict RunEnded RunFailed
    RunInfo RunNotClosed RunNotFound RunStatus ScheduleInfo Skip Stats StepInfo StepMisuse
    StepStatus StorageError StoredValue Succeed SystemClosed TaskExecutor ThreadExecutor
    UnstorableValue ValueTooLarge WaitTimeout WorkerInfo Workflow connect dashboard
"""

MAY_IMPORT = {"storage": {"storage"}, "actors": {"storage", "actors"}}


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_never_go_up_the_layers(layer):
    ours = {
        (name + ".").split(".")[1]
        for path in (ROOT / layer).rglob("*.py")
        for name in imports_in(path)
        if name.split(".")[0] == "perdure"
    }
    assert ours == MAY_IMPORT[layer]


def test_the_public_names_are_just_these():
    assert perdure.__all__ == EXPORTS.split()
    assert [name for name in perdure.__all__ if not hasattr(perdure, name)] == []
    assert perdure.testing.__all__ == ["SimulatedSystem", "context", "crash_actor"]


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
