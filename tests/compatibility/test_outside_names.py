"""The names that scripts, browsers and monitoring know from release 28c3fd9. More may be added."""

import asyncio
import json
import logging
import re
from datetime import UTC, datetime

import httpx
import pytest

import perdure
from perdure import Continue, Fail, Retry, Skip, Succeed, Workflow
from perdure._cli.exits import Exit
from perdure._cli.main import main
from perdure.testing import SimulatedSystem, crash_actor
from tests.end_to_end.core.tools import ask, fail, single
from tests.support import DEADLINE, eventually

RUN_INFO = """id workflow account status reason is_paused created_at started_at ended_at closed_at
    steps cleanup why"""
STEP_INFO = """name status after attempt round losses started_at ended_at worker progress error
    reason waiting_for child wake_at items"""
JSON_KEYS = {
    "ls": "id workflow account status reason created_at closed_at why",
    "show failed --history": f"{RUN_INFO} input result results failures history",
    "watch done": RUN_INFO,
    "start asks": "id",
    "retry failed": "id",
    "send asks other": "id name",
    "pause asks": "id status",
    "resume asks": "id status",
    "cancel asks": "id status",
    "kv get key": "key value",
    "kv ls": "key value",
    "stats": """hosted runs steps_ready steps_running steps_completed steps_failed steps_retried
        steps_lost actors actor_restarts commits failed_commits buffered_updates purge_runner_calls
        purges_peak_in_flight workers""",
    "schedules": "id workflow cron tz account missed overlap next_at",
    "gates take acme": "account holders",
    "gates ls": "account holder note",
    "gates release acme": "account holders",
    "purge acme --yes": """job_id account state position reason principal details queued_at
        started_at ended_at runs_erased error gate_released""",
    "compact": "bytes_before bytes_after",
    "verify": "records runs problems",
}


@pytest.fixture
def system(system):
    system.start(single(fail, "fails"), 1, id="failed").wait(DEADLINE)
    system.start(single(lambda ctx: ctx.effects.put("key", "value"), "ends"), id="done").wait(
        DEADLINE
    )
    system.start(single(ask, "asks"), id="asks").wait(DEADLINE)
    system.schedule("yearly", "ends", "0 0 1 6 *")
    return system


def missing(names, found):
    return set(names.split()) - set(found)


def test_each_command_prints_its_released_json_keys(system, directory, capsys):
    rows = {}
    for command, keys in JSON_KEYS.items():
        assert main([*command.split(), "--dir", str(directory), "--json"]) == 0, command
        rows[command] = json.loads(capsys.readouterr().out.splitlines()[0])
        assert not missing(keys, rows[command]), command
    shown = rows["show failed --history"]
    assert not missing(STEP_INFO, shown["steps"]["only"])
    assert not missing("step error item undo", shown["failures"][0])
    assert not missing("type message traceback", shown["failures"][0]["error"])
    assert not missing("kind at step item details value", shown["history"][0])
    assert not missing("preview data", shown["input"])


def test_exit_codes_keep_their_numbers():
    released = {
        **{"OK": 0, "FAILED": 1, "USAGE": 2, "NOT_FOUND": 3, "REFUSED": 4, "UNAVAILABLE": 5},
        **{"DAMAGED": 6, "TIMED_OUT": 7, "UNEXPECTED": 70},
        **{"INTERRUPTED": 130, "PIPE_CLOSED": 141, "TERMINATED": 143},
    }
    assert {name: Exit[name] for name in released} == released


PAGES = "/ /run?id=done /event?id=done&n=1 /accounts /schedules /system /metrics /static/base.css"
ACTIONS = [
    ("pause", {"run": "asks"}, ""),
    ("resume", {"run": "asks"}, ""),
    ("send", {"run": "asks", "name": "other", "value": 1, "id": "once", "step": None}, ""),
    ("cancel", {"run": "asks", "reason": "why", "kill": False}, "cancelled"),
    ("retry", {"run": "failed", "from_step": "only", "id": "again"}, "run"),
    ("lock", {"account": "acme", "note": "why", "holder": "legal"}, ""),
    ("release", {"account": "acme", "holder": "legal"}, "released"),
    ("purge", {"account": "acme", "confirm": "acme", "reason": "why", "compact": False}, "job"),
    ("unschedule", {"schedule": "yearly"}, ""),
]


def test_the_dashboard_answers_on_its_released_routes(system):
    transport = httpx.ASGITransport(perdure.dashboard(system, authorize=lambda request: True))

    async def visit():
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            for page in PAGES.split():
                assert (await client.get(page)).status_code == 200, page
            for action, body, keys in ACTIONS:
                response = await client.post(f"/api/{action}", json=body)
                assert response.status_code == 200, action
                assert not missing(keys, response.json()), action

    asyncio.run(visit())


def test_metrics_keep_their_names_their_types_and_their_labels(system):
    text = system.stats().prometheus()
    types = dict(re.findall(r"^# TYPE perdure_(\w+) (\w+)$", text, re.MULTILINE))
    gauges = "runs workers steps_ready steps_running actors buffered_updates purges_peak_in_flight"
    counters = """steps_completed steps_failed steps_retried steps_lost actor_restarts commits
        failed_commits purge_runner_calls"""
    assert {types.get(name) for name in gauges.split()} == {"gauge"}
    assert {types.get(f"{name}_total") for name in counters.split()} == {"counter"}
    assert 'perdure_runs{status="waiting"} 1\n' in text
    assert 'perdure_workers{executor="threads"} ' in text


def test_spans_keep_their_names_and_their_attributes(hosts):
    output = hosts.run("""
        import json
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
        from perdure import Fail, Workflow
        from perdure.testing import SimulatedSystem

        spans = {}

        class Collector(SpanProcessor):
            def on_end(self, span):
                spans[span.name] = {"scope": span.instrumentation_scope.name, **span.attributes}

        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(Collector())
        wf = Workflow("w", on_finish=lambda ctx: None)
        wf.step(lambda ctx: [1], name="a", undo=lambda ctx: None, executor="threads")
        wf.map(lambda ctx, item: Fail(), name="b", over="a", executor="threads")
        with SimulatedSystem() as system:
            system.start(wf, id="r").wait()
        print(json.dumps(spans))
    """)
    spans = json.loads(output)
    run = {"scope": "perdure", "perdure.workflow": "w", "perdure.run_id": "r"}
    step = run | {"perdure.attempt": 1, "perdure.round": 0, "perdure.outcome": "returned"}
    assert spans["start w"].items() >= (run | {"perdure.runs": 1}).items()
    for name in ("a", "b", "undo:a", "on_finish"):
        assert spans[f"step {name}"].items() >= (step | {"perdure.step": name}).items()


def test_the_logger_is_named_perdure(system, caplog):
    with caplog.at_level(logging.WARNING):
        crash_actor(system, "fences")
        eventually(lambda: caplog.records)
    assert {record.name for record in caplog.records} == {"perdure"}


def test_a_history_keeps_its_kinds_and_the_keys_of_their_details():
    def eventful(ctx):
        ctx.progress(1, 2, "half")
        if ctx.round == 0 and ctx.attempt == 1:
            raise ValueError
        if ctx.round == 0:
            return Continue(delay=1)
        ctx.once("memo", int)
        return ctx.wait("items", timeout=60)

    workflow = Workflow("w", on_finish=lambda ctx: Fail())
    workflow.step(eventful, retry=Retry(delay=1))
    workflow.map(lambda ctx, item: Skip("why"), name="each", over=eventful)
    workflow.step(lambda ctx: Succeed(), name="last", after="each")
    with SimulatedSystem() as system:
        run = system.start(workflow, delay=1)
        run.pause()
        run.resume()
        system.advance(10)
        run.send("items", [1])
        run.wait()
        found = {event.kind: event.details for event in run.history()}
    for kind, keys in {
        **dict.fromkeys(["run_began", "run_paused", "run_resumed", "result_chosen"], ""),
        **dict.fromkeys(["cleanup_began", "run_closed", "step_completed", "step_woke"], ""),
        **dict.fromkeys(["input_sent", "input_received"], "name"),
        "run_started": "priority until",
        "run_decided": "status",
        "step_started": "worker",
        "step_progressed": "done total note",
        "step_skipped": "reason",
        "step_failed": "error",
        "step_retrying": "error until",
        "step_continued": "until",
        "step_waiting": "name until",
        "entry_recorded": "call name",
        "map_expanded": "items",
    }.items():
        assert not missing(keys, found[kind]), kind


def test_a_ticks_run_is_named_after_its_schedule_and_its_time():
    with SimulatedSystem(now=datetime(2030, 1, 1, 12, tzinfo=UTC)) as system:
        system.schedule("daily", single(lambda ctx: None), "0 0 * * *")
        system.advance(86_400)
        assert [run.id for run in system.runs()] == ["daily@2030-01-02T00:00:00Z"]
