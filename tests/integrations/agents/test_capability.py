"""What the capability does about each of Pydantic AI's features, in a simulated system."""

import asyncio
from datetime import timedelta

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai import Agent, DeferredToolResults, ModelHTTPError, UserError
from pydantic_ai.capabilities import HandleDeferredToolCalls, Instrumentation
from pydantic_ai.external_events import ExternalEventError, wait_for_external_event
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.test import TestModel

from perdure import Queue, Retry, RunFailed, Workflow, activity, current, workflow
from perdure.pydantic_ai import PerdureDurability
from perdure.testing import SimulatedSystem
from tests.integrations.agents import desk
from tests.integrations.agents.desk import agent, build, script, shout


@pytest.fixture
def system():
    with SimulatedSystem() as system:
        yield system


def talking(agent, **options):
    @workflow(name="talk")
    async def talk(prompt):
        return (await agent.run(prompt, **options)).output

    return talk


def activities(run):
    return [label for label in run.info().steps if "__" in label]


def test_outside_a_workflow_and_inside_an_activity_the_agent_is_plain(system):
    @activity
    async def whole():
        return (await agent.run(script("shout a"))).output

    @workflow
    async def outer():
        return await whole()

    assert asyncio.run(whole()) == "A"
    run = system.start(outer)
    assert (run.result(), activities(run)) == ("A", [])


def test_an_agent_in_a_step_of_a_graph_is_durable(system, signals):
    graph = Workflow("graph")

    @graph.step
    async def talk(ctx):
        return (await agent.run(script("shout a", "ask end"))).output

    run = system.start(graph)
    run.wait()
    run.send("end", "bye")
    assert (run.result(), signals.count("requests"), signals.count("calls")) == ("A bye", 3, 1)


def test_runs_of_one_agent_side_by_side_keep_their_answers_and_ids(system, signals):
    seen = []

    @workflow
    async def both():
        results = await asyncio.gather(*(agent.run(script(f"shout {word}")) for word in "ab"))
        seen.append([(each.output, each.run_id, each.conversation_id) for each in results])
        await current().aio.wait("end")

    run = system.start(both)
    run.wait()
    run.send("end")
    run.result()
    (a, b), replayed = seen
    assert replayed == [a, b] and (a[0], b[0]) == ("A", "B") and a[1] != b[1]
    assert signals.count("requests") == 4


def test_a_run_whose_prompt_has_changed_is_blocked_until_a_person_accepts(system):
    def deploy(word):
        @workflow(name="talk")
        async def talk():
            return (await agent.run(script(f"shout {word}", "ask end"))).output

        system.register(talk)

    deploy("old")
    run = system.start("talk")
    run.wait()
    deploy("new")
    run.send("end", "bye")
    assert "other arguments" in run.wait().reason
    run.resume()
    assert run.result() == "OLD bye"


def test_an_approval_is_input_under_its_token(system, signals):
    asked = []

    async def ask(ctx, requests, token):
        asked.append((current().run_id, token, requests))

    careful = build(capabilities=[HandleDeferredToolCalls(ask)])
    careful.tool_plain(shout, name="pay", requires_approval=True)
    run = system.start(talking(careful), script(["pay a", "pay b"]))
    assert run.wait().status == "waiting" and not signals.count("calls")
    [(run_id, token, requests)] = asked
    a, b = (call.tool_call_id for call in requests.approvals)
    system.run(run_id).send(token, DeferredToolResults(approvals={a: True, b: False}))
    assert run.result() == "A The tool call was denied."
    assert (len(asked), signals.values("calls")) == (1, ["a"])


@pytest.mark.parametrize(("at_once", "output"), [(None, "no answer came"), ("sure", "sure")])
def test_an_external_event_is_answered_at_once_or_times_out(system, at_once, output):
    week = timedelta(weeks=1)

    async def enquire(word: str) -> str:
        try:
            return await wait_for_external_event(word, ask=lambda _: at_once, timeout=week)
        except ExternalEventError as error:
            return str(error)

    asking = build()
    asking.tool_plain(enquire, metadata={"perdure": False})
    assert system.start(talking(asking), script("enquire boss")).result().startswith(output)


@pytest.mark.parametrize(
    ("error", "attempts"), [(ModelHTTPError(503, "m"), 4), (UserError("x"), 1)]
)
def test_a_request_is_retried_unless_that_cannot_help(system, error, attempts):
    made = []

    def fail(messages, info):
        made.append(current().attempt)
        raise error

    durability = PerdureDurability(model_options={"retry": Retry(attempts=4)})
    failing = Agent(FunctionModel(fail), name="failing", capabilities=[durability])
    with pytest.raises(RunFailed) as failure:
        system.start(talking(failing), "hello").result()
    assert type(failure.value.__cause__) is type(error)
    assert made == list(range(1, attempts + 1))


def test_a_queue_limits_the_rate_of_requests(system):
    limited, began = build(model_options={"queue": Queue("llm", rate=1, per=60)}), system.now
    assert system.start(talking(limited), script("shout a", "shout b")).result() == "A B"
    assert system.now - began >= timedelta(minutes=2)


def test_a_handler_is_given_each_event_that_is_emitted(system):
    handled = []

    async def handle(ctx, events):
        async for event in events:
            handled.append(event.event_kind)

    both = build(emit_events=True, event_stream_handler=handle)
    run = system.start(talking(both), script("shout a"))
    assert [output.value.event_kind for output in run.stream()] == handled
    assert {"part_start", "function_tool_result"} <= set(handled)


def test_a_replay_reports_no_span_twice(system):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    settings = InstrumentationSettings(tracer_provider=provider)
    traced = build(capabilities=[Instrumentation(settings=settings)])
    run = system.start(talking(traced), script("shout a", "ask end"))
    run.wait()
    run.send("end", "bye")
    run.result()
    names = [span.name for span in exporter.get_finished_spans()]
    assert sum(name.startswith("chat") for name in names) == 3
    assert sum(name.endswith("shout") for name in names) == 1


def test_names_that_are_too_long_are_cut_and_stay_distinct(system):
    run = system.start(talking(build("é" * 63)), script("shout a"))
    assert run.result() == "A"
    assert len({label.partition("#")[0] for label in run.info().steps}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_options": {"undo": print}}, "model_options takes retry, .* but not 'undo'"),
        ({"tool_options": {"timeout": -1}}, "timeout"),
        ({"tool_options": Retry()}, "tool_options must be a dict"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PerdureDurability(**options)


def test_bad_metadata_names_its_tool(system):
    odd = Agent(TestModel(), name="odd", capabilities=[PerdureDurability()])
    odd.tool_plain(shout, metadata={"perdure": {"retries": 3}})
    with pytest.raises(RunFailed, match=r"of tool 'shout' takes .* not 'retries'"):
        system.start(talking(odd), "hello").result()


def test_without_the_extra_the_import_says_what_to_install(hosts):
    output = hosts.run("""
        import sys
        import perdure

        print("pydantic_ai" in sys.modules)
        sys.modules["pydantic_ai"] = None
        try:
            import perdure.pydantic_ai
        except ImportError as error:
            print(error)
    """)
    assert output.startswith("False\n") and "pip install 'perdure[pydantic-ai]'" in output


def test_the_pause_between_polls_of_a_models_job_is_a_durable_sleep(system):
    polls, began = [], system.now

    def poll(messages, info):
        polls.append(current().step)
        return ModelResponse([TextPart("so")], state="suspended" if len(polls) < 3 else "complete")

    class Slow(FunctionModel):
        def continuation_delay(self, response):
            return 3600

    slow = Agent(Slow(poll), name="slow", capabilities=[PerdureDurability()])
    assert system.start(talking(slow), "hello").result().startswith("so")
    assert len(polls) == 3 and system.now - began >= timedelta(hours=2)


def test_a_run_is_cancelled_while_a_tool_waits_and_what_a_tool_did_is_undone(system, signals):
    async def book(word: str) -> str:
        return reserve(word)

    booking = build()
    booking.tool_plain(book, metadata={"perdure": False})
    run = system.start(talking(booking), script("book 12A", "ask payment"))
    run.wait()
    run.cancel()
    assert (run.wait().status, signals.values("released")) == ("cancelled", ["12A"])


@activity(undo=lambda result, seat: desk.signals().set("released", seat))
def reserve(seat):
    return seat
