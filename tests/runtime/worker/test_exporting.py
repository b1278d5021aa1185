"""A worker that is let go first exports its spans, however slow the exporter is."""

import importlib
import logging
import sys
import threading
import time

from tests.runtime.executors.support import COMMAND_EXAMPLE, names_in
from tests.runtime.worker.support import only, own_pid, result, wait_until_dead
from tests.support import DEADLINE

CommandExecutor = names_in(COMMAND_EXAMPLE)["CommandExecutor"]


def tracing(signals, seconds):
    def set_up():
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

        class Slow(SpanExporter):
            def export(self, spans):
                signals.set("exporting")
                logging.getLogger("exporter").warning("this may take a while")
                time.sleep(seconds)
                for span in spans:
                    signals.set("exported", span.name)

        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(Slow(), schedule_delay_millis=600_000))
        trace.set_tracer_provider(provider)

    return set_up


def test_a_clean_close_exports_the_spans_of_every_worker(open_system, signals, caplog):
    def meet(ctx):
        signals.set("began")
        signals.wait("began", 3)

    executors = {"far": CommandExecutor(sys.executable)}
    system = open_system(worker_init=tracing(signals, 1), executors=executors)
    far = only(lambda ctx: meet(ctx), name="meet", executor="far")
    for run in [*system.start_many(only(meet), range(2)), system.start(far)]:
        run.result(timeout=DEADLINE)
    system.close(DEADLINE)
    assert signals.values("exported") == ["step meet"] * 3
    assert caplog.text.count("this may take a while") == 3


def test_a_retired_worker_exports_its_spans(open_system, signals, tmp_path, monkeypatch):
    (tmp_path / "reloaded_app.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("reloaded_app")
    system = open_system(worker_init=tracing(signals, 1))
    retired = result(system, own_pid)
    importlib.reload(module)
    assert result(system, own_pid) != retired
    wait_until_dead(retired)
    assert signals.values("exported") == ["step own_pid"]


def test_an_idle_remote_worker_exports_its_spans(open_system, signals):
    executor = CommandExecutor(sys.executable, idle_timeout=0.01, silence_timeout=5)
    system = open_system(worker_init=tracing(signals, 1), executors={"far": executor})
    wait_until_dead(result(system, own_pid, executor="far"))
    assert signals.values("exported") == ["step own_pid"]


def test_an_exporter_that_hangs_gets_only_the_timeout(open_system, signals):
    system = open_system(worker_init=tracing(signals, 600))
    pid = result(system, own_pid)
    system.close(1)
    wait_until_dead(pid)
    assert (signals.count("exporting"), signals.count("exported")) == (1, 0)


def test_a_worker_with_nothing_to_export_does_not_get_the_timeout(open_system, signals):
    def linger(ctx):
        threading.Thread(target=time.sleep, args=[600]).start()

    system = open_system(worker_init=tracing(signals, 0))
    result(system, linger)
    closing = threading.Thread(target=system.close, args=[600])
    closing.start()
    closing.join(DEADLINE)
    assert not closing.is_alive()
