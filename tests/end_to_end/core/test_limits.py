"""Everything works at its limit, and past it one error gives the size and the limit."""

import pytest

from perdure import MAX_KV_VALUE_SIZE, InvalidWorkflow, Retry, ValueTooLarge, Workflow
from tests.end_to_end.core.tools import HOUR, ask, echo, failure, result, settled, single

LONGEST_NAME = "é" * 64
MAX_VALUE_SIZE = 64 * 2**20
PATIENT = Retry(delay=HOUR)


@pytest.mark.parametrize("name", [LONGEST_NAME, "x", " ", "a/b\n../c", "\U0010ffff" * 32])
def test_any_text_up_to_128_bytes_is_a_name(system, name):
    def only(ctx):
        ctx.effects.put(b"\xff" * 256, ctx.step)
        return ctx.wait(name), ctx.run_id, ctx.account

    wf = Workflow(name)
    wf.step(only, name=name, executor="threads")
    run = system.start(wf, id=name, account=name, serial_key=name)
    run.send(name, 1, id=name)
    assert result(run) == (1, name, name)
    assert list(system.runs(workflow=name, account=name)) == [system.run(name)]
    assert list(system.kv.scan(b"\xff" * 256, account=name)) == [(b"\xff" * 256, name.encode())]
    assert system.purge(name).result().runs_erased == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda system, name: Workflow(name),
        lambda system, name: Workflow("flow").step(echo, name=name),
        lambda system, name: system.start(single(echo), id=name),
        lambda system, name: system.start(single(echo), account=name),
        lambda system, name: system.start(single(ask)).send(name),
        lambda system, name: system.fences.issue(name, "a"),
    ],
)
def test_a_name_of_129_bytes_is_refused(system, use):
    with pytest.raises(ValueError, match="129 bytes and the limit is 128"):
        use(system, LONGEST_NAME + "x")


def test_values_of_the_largest_size_have_no_cap_on_their_sum(system):
    def fill(ctx):
        for number in range(40):
            ctx.effects.put(f"{number:02}", bytes([number]) * MAX_KV_VALUE_SIZE)

    result(system.start(single(fill, executor="processes")))
    assert MAX_KV_VALUE_SIZE == 256 * 1024
    assert [value for _, value in system.kv.scan()] == [bytes([n]) * 2**18 for n in range(40)]


def test_a_key_or_value_past_its_limit_fails_the_step_at_once(system):
    wf = single(lambda ctx: ctx.effects.put(*map(bytes, ctx.input)), retry=PATIENT)
    assert "257 bytes and the limit is 256" in failure(system.start(wf, (257, 0))).error.message
    assert "262145 bytes and the limit is 262144" in str(failure(system.start(wf, (1, 2**18 + 1))))
    with pytest.raises(ValueTooLarge):
        system.kv.get("k" * 257)


def test_an_input_and_a_result_of_64_mib_go_through(system):
    run = system.start(single(echo, executor="processes"), bytes(MAX_VALUE_SIZE))
    assert len(result(run)) == MAX_VALUE_SIZE


def test_an_input_sent_value_or_result_past_64_mib_is_refused(system):
    too_large, limit = bytes(MAX_VALUE_SIZE + 1), f"bytes and the limit is {MAX_VALUE_SIZE}"
    run = system.start(single(lambda ctx: ask(ctx) or [too_large, "x" * 99], retry=PATIENT))
    with pytest.raises(ValueTooLarge, match=f"{len(too_large)} {limit}"):
        system.start(single(echo, "other"), too_large)
    with pytest.raises(ValueTooLarge, match=limit):
        run.send("answer", too_large)
    assert (settled(run).status, list(system.runs())) == ("waiting", [run])
    run.send("answer")
    assert limit in failure(run).error.message


def test_a_workflow_takes_100_000_steps_and_no_more():
    wf = Workflow("large")
    for number in range(100_000):
        wf.step(echo, name=str(number))
    with pytest.raises(InvalidWorkflow, match="100001 steps and the limit is 100000"):
        wf.step(echo)


@pytest.mark.parametrize("letter", ["x", "€", "\udc80"])
def test_error_text_is_cut_at_64_kib_and_still_says_where_and_what(system, letter):
    def verbose(ctx):
        raise RuntimeError("start " + letter * 200_000)

    error = failure(system.start(single(verbose))).error
    assert error.message.startswith("start ")
    assert 60_000 < len(error.message.encode()) <= 64 * 1024
    assert len(error.traceback.encode()) <= 64 * 1024
    assert "in verbose" in error.traceback
    assert "RuntimeError: start " in error.traceback
