import json

from prometheus_client.parser import text_string_to_metric_families

from perdure import Retry, ThreadExecutor, Workflow

TRACED_HOST = """
    import os, signal, sys
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
    from perdure import ActorSystem, Retry, Workflow

    def trace_to_a_file():
        out = open("spans.jsonl", "a")
        exporter = ConsoleSpanExporter(out=out, formatter=lambda s: s.to_json(indent=None) + "\\n")
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)

    child, orders = Workflow("child"), Workflow("orders")

    @child.step
    async def pack(ctx):
        trace.get_tracer("shop").start_span("weigh").end()

    @orders.step(retry=Retry(delay=0))
    def charge(ctx):
        if ctx.attempt == 1:
            raise ConnectionError("the bank is busy")

    @orders.step(after=[charge])
    def ship(ctx):
        ctx.wait("address")
        ctx.call(child)

    trace_to_a_file()
    with ActorSystem("state", [orders, child], worker_init=trace_to_a_file) as system:
        if sys.argv[1] == "first":
            with trace.get_tracer("shop").start_as_current_span("request"):
                run = system.start(orders, id="order-1")
            run.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        system.run("order-1").send("address")
        system.run("order-1").result()
"""


def test_one_trace_runs_from_the_caller_through_workers_retries_a_restart_and_a_child(
    hosts, tmp_path
):
    assert hosts.start(TRACED_HOST, "first").wait(30) == -9
    hosts.run(TRACED_HOST, "second")

    spans = [json.loads(line) for line in (tmp_path / "spans.jsonl").read_text().splitlines()]
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    steps = [span for span in spans if span["name"].startswith("step")]
    assert len({span["context"]["trace_id"] for span in spans}) == 1
    assert {(span["name"], names.get(span["parent_id"])) for span in spans} == {
        ("request", None),
        ("start orders", "request"),
        ("step charge", "start orders"),
        ("step ship", "start orders"),
        ("step pack", "start orders"),
        ("weigh", "step pack"),
    }
    charges = [span for span in steps if span["name"] == "step charge"]
    assert [span["attributes"]["perdure.attempt"] for span in charges] == [1, 2]
    assert [span["status"]["status_code"] for span in charges] == ["ERROR", "UNSET"]
    assert "the bank is busy" in charges[0]["events"][0]["attributes"]["exception.stacktrace"]
    ships = [span for span in steps if span["name"] == "step ship"]
    assert ships[0]["attributes"]["perdure.outcome"] == "suspended"
    assert ships[-1]["attributes"]["perdure.outcome"] == "returned"
    assert {span["status"]["status_code"] for span in ships} == {"UNSET"}


def test_each_attempt_of_an_activity_is_a_span_under_its_callers(hosts):
    output = hosts.run("""
        import json
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from perdure import ActorSystem, Retry, activity, current, workflow

        provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)

        @activity(retry=Retry(delay=0))
        def charge(attempts):
            assert current().attempt == attempts

        @workflow(executor="threads")
        def order():
            charge(1), charge(2), current().sleep(0.01)

        with ActorSystem("state") as system:
            system.start(order).result()
        spans = exporter.get_finished_spans()
        names = {span.context.span_id: span.name for span in spans}
        print(json.dumps([
            [s.name, names[s.parent.span_id], s.attributes["perdure.attempt"], s.status.is_ok]
            for s in spans
            if "charge" in s.name
        ]))
    """)
    assert json.loads(output) == [
        ["step charge", "step order", 1, True],
        ["step charge#2", "step order", 1, False],
        ["step charge#2", "step order", 2, True],
    ]


def test_without_opentelemetry_in_use_neither_host_nor_worker_imports_it(hosts):
    output = hosts.run("""
        import sys
        from perdure import ActorSystem, Workflow

        loaded = lambda ctx: any(name.startswith("opentelemetry") for name in sys.modules)
        with ActorSystem("state") as system:
            print(system.start(Workflow.sequence("w", [loaded])).result(), loaded(None))
    """)
    assert output == "False False\n"


def test_prometheus_reads_the_metrics(open_system):
    name = 'odd "name"\\\n'
    flaky = Workflow("flaky")
    flaky.step(lambda ctx: 1 / (ctx.attempt - 1), retry=Retry(delay=0), executor=name)
    system = open_system(executors={name: ThreadExecutor()})
    system.start(flaky).result()

    families = list(text_string_to_metric_families(system.stats().prometheus()))
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert samples["perdure_runs", "completed"] == 1
    assert samples["perdure_runs", "failed"] == 0
    assert samples["perdure_workers", name] == 1
    assert samples[("perdure_steps_completed_total",)] == 1
    assert samples[("perdure_steps_retried_total",)] == 1
    assert {family.type for family in families} == {"counter", "gauge"}


def test_spans_qualify_an_errors_type_and_a_stored_context_is_cut(hosts):
    script = """
        from opentelemetry import context, propagate, trace
        from opentelemetry.propagators.composite import CompositePropagator
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from perdure import Retry, Workflow
        from perdure.testing import SimulatedSystem

        class Bulky:
            def inject(self, carrier, context, setter):
                carrier.update(first="x" * 10**6, second="y" * 10**6)

            def extract(self, carrier, context, getter):
                sizes.add(sum(map(len, [*carrier, *carrier.values()])))
                return context

        class Bank:
            class Declined(Exception):
                pass

        def charge(ctx):
            raise OSError if ctx.attempt == 1 else Bank.Declined

        sizes, spans, provider = set(), InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(spans))
        trace.set_tracer_provider(provider)
        propagate.set_global_textmap(CompositePropagator([Bulky(), propagate.get_global_textmap()]))
        flow = Workflow.sequence("orders", [charge], retry=Retry(attempts=2, delay=0))
        with SimulatedSystem([flow]) as system:
            print(system.start(flow).wait().steps["charge"].error.type, *sizes)
        start, *steps = spans.get_finished_spans()
        assert {step.parent.span_id for step in steps} == {start.context.span_id}
        print(*(step.events[0].attributes["exception.type"] for step in steps))
    """
    assert hosts.run(script).splitlines() == ["Declined 65536", "OSError __main__.Bank.Declined"]
