"""The code that is deployed: workflows that carry out the program which is their input.

The second release renames a workflow and some activities, and has the patches. A bad one goes
wrong at places that the runs have passed.
"""

import asyncio
import contextlib
import inspect
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from perdure import (
    Continue,
    Queue,
    Retry,
    RunFailed,
    WaitTimeout,
    Workflow,
    activity,
    current,
    workflow,
)
from tests.simulation import probe
from tests.simulation.functions.programs import ATTEMPTS, Declined, mix
from tests.simulation.functions.worker import this_worker

NEVER = 10**6  # so often is nothing lost, and nothing times out
RETRY = Retry(ATTEMPTS, delay=0.3, crashes=NEVER)
ACTIVITIES = {
    "work": {},
    "reserve": {"undo": True},
    "narrow": {"queue": Queue("narrow", concurrency=1)},
    "remote": {"undo": True, "executor": "processes"},
    "slow": {"timeout": 4, "retry": Retry(NEVER, delay=0, crashes=NEVER, give_up_on=(Declined,))},
    "stray": {},  # only a bad release calls it
}
RENAMED = "work", "reserve", "async"


class BadCode(Exception):
    pass


@dataclass(frozen=True)
class Call:
    """An activity's first argument. It is not plain data, so no replay can go by it."""

    name: str
    place: tuple
    fails: int = 0
    is_large: bool = False


class Result(NamedTuple):
    place: tuple
    argument: object
    serial: int  # no two executions of anything give the same
    padding: bytes = b""

    def __repr__(self):
        return f"Result{self[:3]}"


class Release:
    def __init__(self, version, is_bad=False):
        self.version, self.is_bad = version, is_bad
        self.activities = {
            (name, blocks): self._activity(name, blocks, **options)
            for name, options in ACTIVITIES.items()
            for blocks in (False, True)
        }

        async def carry_out(program, place, value):
            return await Interpreter(self, program.kind).run(program, place, value)

        def plain(program, place, value):
            return _without_a_loop(carry_out(program, place, value))

        async def step(ctx):
            return await carry_out(*ctx.input)

        graph = Workflow("step")
        graph.step(step, retry=Retry(1, crashes=NEVER))
        retry = Retry(2, delay=0.1, crashes=NEVER)
        self.workflows = {
            "plain": workflow(plain, retry=retry, **self._names("plain")),
            "async": workflow(carry_out, retry=retry, **self._names("async")),
            "step": graph,
        }
        self.deployment = probe.Deployment(self.workflows.values(), None, None)

    def start_of(self, program, place, value):
        """A workflow and its input."""
        if program.kind == "step":
            return self.workflows["step"], (program, place, value)
        return self.workflows[program.kind].bind(program, place, value), None

    def _names(self, name, suffix=""):
        if self.version > 1 and name in RENAMED:
            return {"name": f"{name} renamed{suffix}", "aliases": [name + suffix]}
        return {"name": name + suffix}

    def _activity(self, name, blocks, undo=False, **options):
        async def attempt(call, argument):
            return await _attempt(call, argument, blocks)

        def plain(call, argument):
            return _without_a_loop(attempt(call, argument))

        async def take_back(result, call, argument):
            worker = this_worker.get()
            worker.witness.undoing(call, argument, result, current())
            await worker.pause(blocks)

        def take_back_plainly(result, call, argument):
            _without_a_loop(take_back(result, call, argument))

        if undo:
            options["undo"] = take_back_plainly if blocks else take_back
        options = {"retry": RETRY} | options | self._names(name, " plainly" * blocks)
        return activity(plain if blocks else attempt, **options)


release = cache(Release)


async def _attempt(call, argument, blocks):
    worker, context = this_worker.get(), current()
    with worker.witness.attempt(call, argument, context) as serial:
        await worker.pause(blocks, for_ever=call.name == "slow" and context.attempt == 1)
        context.effects.put(repr(call.place), str(serial))
        if call.fails >= ATTEMPTS or (call.name != "slow" and context.attempt <= call.fails):
            raise Declined(call.place)
        return Result(call.place, argument, serial, bytes(1500 * call.is_large))


def _without_a_loop(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("plain code has awaited something")


class Interpreter:
    """Carries out one round of a program through the public API, and tells what it sees."""

    def __init__(self, release, kind):
        self._release, self._kind, self._worker = release, kind, this_worker.get()
        self._context, self._witness = current(), self._worker.witness
        self._calls = self._context if kind == "plain" else self._context.aio

    async def run(self, program, place, value):
        context = self._context
        value = value if context.round == 0 else context.state
        value = await self._block(program.body, (*place, context.round), value)
        return Continue(value) if context.round + 1 < program.rounds else value

    async def _block(self, block, place, value):
        for position, statement in enumerate(block):
            here = (*place, position)
            given = value
            if self._release.is_bad and (mistake := self._witness.mistake_at(here)):
                given = await self._go_wrong(mistake, here, value)
            carry_out = getattr(self, "_" + type(statement).__name__.lower())
            value = mix(value, here, await carry_out(statement, here, given))
        return value

    async def _go_wrong(self, mistake, place, value):
        if mistake == "raise":
            raise BadCode
        if mistake != "argument":
            stray = self._release.activities["stray", self._kind == "plain" or mistake == "block"]
            await _awaited(stray(Call("stray", place), None))
        return ~value  # which is another argument

    async def _answer(self, place, call, *arguments, **options):
        """Make a durable call."""
        self._witness.calling(place)
        try:
            answer = await _awaited(call(*arguments, **options))
        except WaitTimeout:
            answer = None
        except Declined as error:
            self._witness.see(place, error.args)
            raise
        except RunFailed as error:
            if not isinstance(error.__cause__, Declined):
                raise
            self._witness.see(place, error.__cause__.args)
            raise Declined(place) from error
        return self._witness.see(place, answer)

    def _name(self, place):
        """A step finds its calls by their order, so in branches it must name them."""
        return repr(place) if self._kind == "step" else None

    async def _activity(self, call, place, value):
        function = self._release.activities[call.name, call.blocks]
        argument = None if call.is_bare else value
        details = Call(call.name, place, call.fails, call.is_large)
        return await self._answer(place, function, details, argument)

    async def _once(self, once, place, value):
        async def memo():
            serial = self._witness.memo(place)
            await self._worker.pause(self._kind == "plain")
            if once.fails:
                raise Declined(place)
            return Result(place, value, serial)

        function = (lambda: _without_a_loop(memo())) if self._kind == "plain" else memo
        return await self._answer(place, self._calls.once, self._name(place) or "memo", function)

    async def _now(self, now, place, value):
        return await self._answer(place, self._calls.now)

    async def _sleep(self, sleep, place, value):
        return await self._answer(place, self._calls.sleep, sleep.seconds, name=self._name(place))

    async def _wait(self, wait, place, value):
        names = [name + (self._name(place) or "") for name in wait.names]
        if len(names) > 1:
            answer = await self._answer(place, self._calls.wait_any, names, wait.timeout)
            self._witness.took(place, answer and answer[1])
        else:
            answer = await self._answer(place, self._calls.wait, names[0], wait.timeout)
            self._witness.took(place, answer)
        return answer

    async def _spin(self, spin, place, value):
        for _ in range(spin.turns):
            await asyncio.sleep(0)

    async def _emit(self, emit, place, value):
        self._context.emit((place, value))

    async def _tag(self, tag, place, value):
        await _awaited(self._calls.tag(at=str(mix(0, place))))

    async def _spawn(self, spawn, place, value):
        start = self._release.start_of(spawn.program, place, value)
        return await self._answer(place, self._context.spawn, *start)

    async def _child(self, child, place, value):
        start = self._release.start_of(child.program, place, value)
        return await self._answer(place, self._calls.call, *start, name=self._name(place))

    async def _raise(self, statement, place, value):
        raise Declined(place)

    async def _try(self, statement, place, value):
        try:
            return await self._block(statement.body, place, value)
        except Declined as error:
            return error.args

    async def _loop(self, loop, place, value):
        for turn in range(loop.turns):
            value = await self._block(loop.body, (*place, turn), value)
        return value

    async def _if(self, choice, place, value):
        return await self._block(choice.arms[value % 2], (*place, value % 2), value)

    async def _patch(self, patch, place, value):
        is_asked = self._release.version > 1
        arm = int(is_asked and self._context.patched("change"))
        self._witness.chose(place, arm, is_asked)
        return await self._block(patch.arms[arm], (*place, arm), value)

    async def _fork(self, fork, place, value):
        try:
            if fork.is_group:
                results = await self._in_a_group(fork.branches, place, value)
            else:
                results = await asyncio.gather(*self._tasks(fork.branches, place, value))
        except Declined as error:
            self._witness.see(place, error.args[0][len(place)])
            raise
        self._witness.see(place, None)
        return results

    async def _in_a_group(self, branches, place, value):
        try:
            async with asyncio.TaskGroup() as group:
                tasks = self._tasks(branches, place, value, group)
        except BaseExceptionGroup as errors:
            unusual = [error for error in errors.exceptions if not isinstance(error, Declined)]
            raise (unusual or errors.exceptions)[0] from None
        return [task.result() for task in tasks]

    async def _race(self, race, place, value):
        tasks = self._tasks(race.branches, place, value)
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks if race.losers == "cancel" else ():
                task.cancel()
        winners = [number for number, task in enumerate(tasks) if task in done]
        for number in winners:
            with contextlib.suppress(Declined):
                tasks[number].result()  # one that is being unwound has won nothing
        results = [tasks[self._witness.see(place, winners)[0]].result()]
        results.append(await self._block(race.then, (*place, "then"), results[0]))
        for task in tasks if race.losers == "join" else ():
            with contextlib.suppress(Declined):
                results.append(await task)
        return results

    def _tasks(self, branches, place, value, maker=asyncio):
        async def branch(number):
            try:
                return await self._block(branches[number], (*place, number), value)
            except (Declined, BadCode):
                raise
            except Exception as error:  # nobody may be left to await it
                self._witness.fail("step", f"the branch {(*place, number)} met {error!r}")
                raise

        return [maker.create_task(branch(number)) for number in range(len(branches))]


async def _awaited(result):
    return await result if inspect.isawaitable(result) else result
