"""Agents in worker processes, through kills and restarts."""

import pytest
from pydantic_ai import PartDeltaEvent

from perdure import RunFailed, connect
from tests.integrations.agents.desk import (
    Note,
    converse,
    converse_aloud,
    converse_plainly,
    script,
)
from tests.support import eventually, is_alive
from tests.test_docs import run_examples

HOST = """
    import sys
    from perdure import ActorSystem
    from tests.integrations.agents.desk import converse

    with ActorSystem(sys.argv[1], [converse]) as system:
        print(system.start(converse, sys.argv[2], id="talk").result())
"""
TOOL = "desk__function_toolset__<agent>.call_tool:"


def test_a_sigkill_repeats_no_request_or_call_that_had_returned(hosts, directory, signals):
    prompt = script("shout one", ["shout two", "hold gate"], "shout three")
    host = hosts.start(HOST, directory, prompt)
    signals.wait("held", timeout=60)
    with connect(directory) as client:
        run, beside = client.run("talk"), f"{TOOL}shout#2"
        eventually(lambda: getattr(run.info().steps.get(beside), "status", "") == "completed")
    host.kill()
    host.wait()
    assert signals.values("requests") == ["0", "1"]

    host = hosts.start(HOST, directory, prompt)
    first, second = signals.wait("held", 2, timeout=60)
    signals.set("gate")
    assert host.communicate()[0] == "ONE TWO gate THREE\n"
    assert signals.values("requests") == ["0", "1", "2", "3"]
    assert signals.values("calls") == ["one", "two", "three"]
    assert first == second  # the call that was cut short has its key again


def test_a_tool_that_kills_its_worker_is_all_that_runs_again(system, signals):
    assert system.start(converse, script("shout one", "die two")).result() == "ONE two"
    assert (signals.values("requests"), signals.count("calls")) == (["0", "1", "2"], 1)


def test_a_timeout_really_ends_a_plain_tool(system, signals):
    with pytest.raises(RunFailed, match="timeout of 1 s"):
        system.start(converse, script("hang never")).result()
    [worker] = signals.values("hung")
    eventually(lambda: not is_alive(int(worker)))


def test_tools_run_side_by_side_and_keep_their_answers_on_a_replay(open_system, signals):
    system = open_system(converse)
    run = system.start(
        converse, script(["hold gate", "release gate", "shout a"], "ask end"), id="r"
    )
    assert run.wait().status == "waiting"
    system.close()
    run = open_system(converse).run("r")
    run.send("end", "bye")
    assert run.result() == "gate released A bye"
    assert (signals.count("held"), signals.count("calls"), signals.count("requests")) == (1, 1, 3)


@pytest.mark.parametrize(
    ("flow", "tool"), [(converse, "ask"), (converse, "ask_plainly"), (converse_plainly, "ask")]
)
def test_a_tool_waits_for_a_person_through_a_restart(open_system, signals, flow, tool):
    system = open_system(flow)
    run = system.start(flow, script("shout one", f"{tool} approval", "shout two"), id="r")
    assert run.wait().status == "waiting"
    assert not any(worker.steps for worker in system.stats().workers)
    system.close()
    run = open_system(flow).run("r")
    run.send("approval", "yes")
    assert run.result() == "ONE yes TWO"
    assert signals.values("requests") == ["0", "1", "2", "3"]
    assert signals.values("calls") == ["one", "two"]


def test_tools_start_children_while_another_waits(system, signals):
    run = system.start(converse, script(["delegate a", "ask approval", "delegate b"]))
    eventually(lambda: system.count(parent=run.id, status="completed") == 2)
    run.send("approval", "yes")
    assert run.result() == "A yes B"
    assert sorted(signals.values("calls")) == ["a", "b"]


def test_events_reach_the_stream_live_and_a_replay_adds_none(open_system, signals):
    system = open_system(converse_aloud)
    run = system.start(converse_aloud, script(["note hello", "shout one"], "ask end"), id="r")
    live = (output.value for output in run.stream())
    result = next(event for event in live if event.event_kind == "function_tool_result")
    assert result.part.content == "ONE"  # while `note` is still running
    signals.set("noted")
    assert run.wait().status == "waiting"
    system.close()

    run = open_system(converse_aloud).run("r")
    run.send("end", "bye")
    assert run.result() == "hello ONE bye"
    events = [output.value for output in run.stream()]
    calls = [e.part.tool_name for e in events if e.event_kind == "function_tool_call"]
    results = [e.part.content for e in events if e.event_kind == "function_tool_result"]
    assert (calls, results) == (["note", "shout", "ask"], ["ONE", "hello", "bye"])
    assert [event.word for event in events if isinstance(event, Note)] == ["hello"]
    assert [e.delta.content_delta for e in events if isinstance(e, PartDeltaEvent)][-1] == "bye "


def test_a_tool_has_its_own_attempts_and_a_retry_keeps_what_was_done(system, signals):
    assert system.start(converse, script("flaky 1", "refuse it")).result() == "up not-it"
    first, second, refused = signals.values("calls")
    assert (first, refused) == (second, "it")

    run = system.start(converse, script("shout one", "flaky 2"))
    with pytest.raises(RunFailed) as failure:
        run.result()
    assert isinstance(failure.value.__cause__, ConnectionError)
    before = signals.count("requests"), signals.count("calls")
    with pytest.raises(RunFailed, match="down"):
        run.retry().result()
    assert (signals.count("requests"), signals.count("calls")) == (before[0], before[1] + 2)


def test_the_examples_of_the_docs_run(hosts, tmp_path):
    run_examples("docs/pydantic-ai.md", hosts, tmp_path)
