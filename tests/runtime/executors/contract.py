"""What every executor must do. A subclass gives the `source` that makes its `executor`.

Most tests share one system, since a remote worker is slow to start.
"""

import asyncio
import contextlib
import importlib
import logging
import os
import signal
import sys
import textwrap

import pytest

from perdure import ActorSystem, Continue, Progress, Retry, RunFailed, Workflow
from tests.runtime.executors.support import (
    PATIENCE,
    flow,
    hang,
    is_present,
    leaks_forbidden,
    names_in,
    present,
    result,
    step_of,
)
from tests.support import eventually

ONCE = Retry(attempts=1, crashes=1)

inits, wrapped = [], set()


def worker_init():
    inits.append(os.getpid())


@contextlib.contextmanager
def around_step(ctx):
    wrapped.add(ctx.run_id)
    yield


def error_of(run):
    with pytest.raises(RunFailed) as failure:
        result(run)
    return failure.value.error


class Contract:
    source: str
    can_kill = True

    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def nothing_leaks(cls):
        with leaks_forbidden():
            yield

    @pytest.fixture(scope="class")
    @classmethod
    def system(cls, tmp_path_factory, nothing_leaks):
        hooks = {"worker_init": worker_init, "around_step": around_step}
        system = cls.open(tmp_path_factory.mktemp("state"), **hooks)
        yield system
        system.close(0)

    @classmethod
    def open(cls, path, *workflows, **options):
        executors = {"tested": names_in(cls.source)["executor"]}
        return ActorSystem(path, workflows, executors=executors, **options)

    def script(self, body):
        return f"{self.source}\n{textwrap.dedent(body)}"

    def hang(self):
        """A step that only this executor's strongest means will end."""
        can_kill = self.can_kill
        return lambda signals, ctx: hang(signals, None if can_kill else ctx)

    def test_large_values_pass_into_between_and_out_of_steps(self, system):
        def reverse(ctx):
            return ctx.input[::-1]

        def double(ctx):
            return ctx.result(reverse) * 2

        data = bytes(range(256)) * 8_000
        assert result(system.start(flow(reverse, double), data)) == data[::-1] * 2

    def test_effects_land_only_with_the_attempt_that_succeeds_and_can_be_read(self, system):
        def write(ctx):
            ctx.effects.put(f"attempt/{ctx.attempt}", "made")
            if ctx.attempt == 1:
                raise ValueError("not yet")

        def read(ctx):
            return ctx.kv.get("attempt/2"), list(ctx.kv.scan("attempt/"))

        run = system.start(flow(write, read, retry=Retry(delay=0)))
        assert result(run) == (b"made", [(b"attempt/2", b"made")])

    def test_an_error_keeps_its_type_message_and_traceback(self, system):
        def refuse(ctx):
            raise LookupError("no such order")

        error = error_of(system.start(flow(refuse, retry=ONCE)))
        assert (error.type, error.message) == ("LookupError", "no such order")
        assert "in refuse" in error.traceback

    def test_a_step_waits_and_sleeps_without_repeating_what_it_did_once(self, system, signals):
        def approve(ctx):
            ctx.once("ask", signals.set, "asked")
            answer = ctx.wait("approval")
            ctx.sleep(0.01)
            return answer

        run = system.start(flow(approve))
        assert run.wait(PATIENCE).status == "waiting"
        run.send("approval", "yes")
        assert (result(run), signals.count("asked")) == ("yes", 1)

    def test_loops_maps_and_children_work(self, system):
        child = flow(lambda ctx: ctx.input**2)
        system.register(child)
        parent, name = Workflow("parent"), child.name

        @parent.step(executor="tested")
        def count(ctx):
            numbers = [*(ctx.state or []), ctx.round]
            return Continue(numbers) if ctx.round < 3 else numbers

        parent.map(lambda ctx, n: ctx.call(name, n), name="square", over=count, executor="tested")
        assert result(system.start(parent)) == [0, 1, 4, 9]

    def test_progress_output_and_the_worker_show_while_the_step_runs(self, system, signals):
        def work(ctx):
            ctx.emit("first")
            ctx.progress(1, 2, "halfway")
            signals.wait("seen", timeout=PATIENCE)

        run = system.start(flow(work))
        eventually(lambda: step_of(run).progress == Progress(1, 2, "halfway"), PATIENCE)
        assert next(run.stream()).value == "first"
        busy = [(each.executor, each.name) for each in system.stats().workers if each.steps]
        assert busy == [("tested", step_of(run).worker)]
        signals.set("seen")
        result(run)

    def test_log_records_reach_the_host_at_its_levels(self, system, caplog):
        def talk(ctx):
            logging.getLogger("shop").debug("unwanted")
            logging.getLogger("shop").info("order %d", 7)

        caplog.set_level(logging.INFO, "shop")
        run = system.start(flow(talk))
        result(run)
        [record] = [each for each in caplog.records if each.name == "shop"]
        assert record.getMessage() == "order 7"
        if self.can_kill:
            assert (record.run_id, record.step, record.attempt) == (run.id, "talk", 1)

    def test_worker_init_has_run_once_and_around_step_wraps_the_step(self, system):
        def look(ctx):
            from tests.runtime.executors import contract

            return contract.inits.count(os.getpid()), ctx.run_id in contract.wrapped

        assert result(system.start(flow(look))) == (1 if self.can_kill else 0, True)

    def test_a_reloaded_module_takes_effect(self, system, tmp_path, monkeypatch):
        source = tmp_path / "reloaded_steps.py"
        source.write_text("def version(ctx): return 1")
        monkeypatch.syspath_prepend(tmp_path)
        module = importlib.import_module(source.stem)
        try:
            assert result(system.start(flow(module.version))) == 1
            source.write_text("def version(ctx): return 22")
            assert result(system.start(flow(importlib.reload(module).version))) == 22
        finally:
            del sys.modules[source.stem]

    def test_many_tiny_steps_each_run_once(self, system, signals):
        def tiny(ctx):
            signals.set("ran", ctx.input)
            return ctx.input

        runs = system.start_many(flow(tiny), range(600))
        assert [result(run) for run in runs] == list(range(600))
        assert sorted(map(int, signals.values("ran"))) == list(range(600))

    def test_a_tiny_step_that_turns_out_slow_holds_up_no_others(self, system, signals):
        def usually_tiny(ctx):
            if ctx.input:
                signals.wait("others are done", timeout=PATIENCE)

        workflow = flow(usually_tiny, retry=ONCE)
        for run in system.start_many(workflow, [False] * 50):
            result(run)
        slow, *others = system.start_many(workflow, [True] + [False] * 50)
        for run in others:
            result(run)
        signals.set("others are done")
        result(slow)

    def test_async_steps_run_side_by_side_and_can_use_their_context(self, system, signals):
        async def meet(ctx):
            await ctx.aio.once("arrive", signals.set, "arrived")
            while signals.count("arrived") < 80:
                await asyncio.sleep(0.1)
            return await ctx.aio.kv.get("nothing")

        assert [result(run) for run in system.start_many(flow(meet), range(80))] == [None] * 80

    def test_killing_an_async_step_cancels_it(self, system, signals):
        async def idle(ctx):
            with present(signals):
                await asyncio.Event().wait()

        run = system.start(flow(idle))
        signals.wait("present", timeout=PATIENCE)
        run.cancel(kill=True)
        assert run.wait(PATIENCE).closed_at is not None
        eventually(lambda: not is_present(signals))

    def test_a_cancelled_step_is_told_and_its_effects_are_dropped(self, system, signals):
        def heed(ctx):
            ctx.effects.put("cancelled", "written")
            hang(signals, ctx)
            signals.set("stopped by itself")

        run = system.start(flow(heed))
        signals.wait("present", timeout=PATIENCE)
        run.cancel()
        assert run.wait(PATIENCE).status == "cancelled"
        assert (signals.count("stopped by itself"), system.kv.get("cancelled")) == (1, None)

    def test_cancel_with_kill_ends_the_step(self, system, signals):
        stay = self.hang()
        run = system.start(flow(lambda ctx: stay(signals, ctx)))
        signals.wait("present", timeout=PATIENCE)
        assert is_present(signals)
        run.cancel(kill=True)
        assert run.wait(PATIENCE).closed_at is not None
        eventually(lambda: not is_present(signals))

    @pytest.mark.parametrize(
        ("limit", "error"), [("timeout", "StepTimeout"), ("lease", "StepLost")]
    )
    def test_a_step_is_ended_at_its_limit(self, system, signals, limit, error):
        stay = self.hang()
        run = system.start(flow(lambda ctx: stay(signals, ctx), retry=ONCE, **{limit: 0.3}))
        assert error_of(run).type == error
        eventually(lambda: not is_present(signals))

    def test_pause_lets_a_running_step_finish_and_begins_no_other(self, system, signals):
        def first(ctx):
            signals.set("began")
            signals.wait("paused", timeout=PATIENCE)

        def second(ctx):
            signals.set("went on")

        run = system.start(flow(first, second))
        signals.wait("began", timeout=PATIENCE)
        run.pause()
        signals.set("paused")
        assert [step.status for step in run.wait(PATIENCE).steps.values()] == [
            "completed",
            "pending",
        ]
        assert signals.count("went on") == 0
        run.resume()
        result(run)

    def test_a_step_that_takes_its_process_down_is_a_counted_loss(self, system, signals):
        if not self.can_kill:
            pytest.skip("its process is the host")

        def crash(ctx):
            signals.set("began")
            os.kill(os.getpid(), signal.SIGKILL)

        error = error_of(system.start(flow(crash, retry=Retry(delay=0, crashes=2))))
        assert (error.type, signals.count("began")) == ("StepLost", 2)
        assert "SIGKILL" in error.message

    def test_closing_ends_a_step_which_runs_again_at_no_cost(self, directory, signals):
        stay = self.hang()

        def interrupted(ctx):
            if not signals.count("present"):
                stay(signals, ctx)
            return ctx.attempt

        workflow = flow(interrupted, retry=ONCE)
        with contextlib.closing(self.open(directory)) as system:
            system.start(workflow, id="kept")
            signals.wait("present", timeout=PATIENCE)
            system.close(0)
        eventually(lambda: not is_present(signals))
        with self.open(directory, workflow) as system:
            assert result(system.run("kept")) == 1

    def test_main_code_works_nothing_global_changes_and_steps_die_with_the_host(
        self, hosts, signals
    ):
        script = self.script("""
            import dataclasses, signal, sys
            from perdure import ActorSystem
            from tests.runtime.executors.support import flow, hang
            from tests.support import Signals

            @dataclasses.dataclass
            class Order:
                items: int

            def state():
                return signal.getsignal(signal.SIGTERM), sys.excepthook, "ray" in sys.modules

            def grow(ctx):
                return type(ctx.input)(ctx.input.items + 1)

            def stay(ctx):
                hang(Signals(ctx.input))

            before = state()
            system = ActorSystem("state", executors={"tested": executor})
            grown = system.start(flow(grow), Order(1)).result()
            print(grown == Order(2), state() == before, flush=True)
            system.start(flow(stay), sys.argv[1]).result()
        """)
        host = hosts.start(script, signals.folder)
        assert host.stdout.readline() == "True True\n"
        signals.wait("present", timeout=PATIENCE)
        host.kill()
        eventually(lambda: not is_present(signals), timeout=20)  # before silence could end it
