"""`manage.py perdure`."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import CommandError, call_command
from django.test import override_settings

from tests.integrations.django.conftest import APP, value_of
from tests.support import DEADLINE


@pytest.fixture
def manage(project, hosts):
    return lambda *words: hosts.launch(
        sys.executable, "-m", "django", "perdure", *words, stderr=subprocess.PIPE
    )


def outcome(process):
    output, errors = process.communicate(timeout=2 * DEADLINE)
    return process.returncode, output + errors


def test_serve_runs_the_projects_tasks_and_a_target_until_sigterm(tasks, backend, manage, notes):
    server = manage("serve", f"{APP}.workflows:asurvey")
    assert server.stdout.readline().startswith("serving")
    value_of(tasks.write.enqueue("task"))
    for name in "survey", "asurvey":
        backend.client.start(name, 1).result(timeout=DEADLINE)
    assert notes() == ["task", "0", "last", "0", "later", "later"]
    server.terminate()
    assert outcome(server)[0] == 0


def test_it_is_the_command_line_on_the_projects_store(tasks, manage, monkeypatch):
    result = tasks.echo.enqueue()
    monkeypatch.setenv("PERDURE_DIR", "elsewhere")
    settings = os.environ["DJANGO_SETTINGS_MODULE"]
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")
    code, printed = outcome(manage("--json", "ls", "--settings", settings, "--backend=default"))
    assert (code, json.loads(printed)["id"]) == (0, result.id)
    code, printed = outcome(manage(f"--settings={settings}", "show", "--", "--backend"))
    assert code == 3 and "'--backend'" in printed
    code, printed = outcome(manage("--help", "--settings", settings))
    assert code == 0 and printed.startswith("Usage: manage.py perdure") and "retry-now" in printed


def test_check_finds_a_task_that_is_gone_and_runs_nothing(tasks, backend, manage, notes, outbox):
    tasks.write.enqueue("now")
    tasks.write.using(queue_name="wide", run_after=datetime.now(UTC) + timedelta(1)).enqueue("")
    assert outcome(manage("check")) == (0, "none of 2 unfinished runs would block\n")
    backend.client.start(tasks.workflows.asurvey, 1)
    code, printed = outcome(manage("check"))
    assert code == 1 and "asurvey" in printed
    assert notes() == []


def test_call_command_works_and_a_backend_must_be_perdures(project, tasks, capsys):
    tasks.echo.enqueue()
    call_command("perdure", "count", "--json")
    assert json.loads(capsys.readouterr().out) == {"count": 1}
    with pytest.raises(CommandError, match="--backend must be one of default"):
        call_command("perdure", "count", backend="other")
    with override_settings(TASKS={}), pytest.raises(CommandError, match="no BACKEND in TASKS"):
        call_command("perdure", "count")
