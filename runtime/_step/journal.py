"""One durable call: finding its entry, waiting for its answer, and being cancelled.

Calls are written once, as generators (see `ops`). The `Journal` is the port that performs their
requests, blocking or on an event loop.
"""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

import msgspec
from msgspec.structs import replace

from perdure._base.errors import StepMisuse
from perdure._base.ops import Op
from perdure._step.current import branch_scope, last_call
from perdure._step.earlier_calls import EarlierCalls
from perdure._step.matching import Wanted, other_arguments
from perdure._step.replica import Replica, fingerprint
from perdure._step.session import Interrupted, Session
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import QueueSpec
from perdure.actors.protocol.journal_keys import label_of
from perdure.storage.schema.events import EarlierCall, Entry, Site, UndoCall
from perdure.storage.schema.values import Value

if TYPE_CHECKING:
    from perdure._step.branches import Branches

E = TypeVar("E", bound=BaseException)

MOST_CALLS = 50_000  # in one journal of a workflow function
PARK_FROM = 8  # entries; to replay fewer costs less than a thread or a place in the cache
MOST_ERRORS_REMEMBERED = 100
WHICH_BRANCHES = object()  # a request; its answer is None unless the call is awaited on a loop


class Invoke(NamedTuple):
    """Asks the port, rather than the engine, to call a function and await it if need be."""

    call: Callable[[], Any]


class Journal(Replica):
    """A step's journal, as its durable calls use it."""

    is_sequential = False  # a plain workflow function, whose calls come in one order
    is_unwinding = False  # every durable call raises, and records nothing
    must_ask = False  # the next activity may begin only once that has committed
    # Keeps a plain function until it can go on, and then says True.
    park: Callable[[tasks.Suspended], bool] | None = None
    # Has the executor's own thread call a function, for a workflow function on another.
    call_outside: Callable[[Callable[[], Any]], Any] | None = None

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.scope = session  # which `branch_scope` holds, for as long as the step lives

    @cached_property
    def final_errors(self) -> deque[BaseException]:
        """The latest recorded errors that were raised. To retry the step would only repeat them."""
        return deque(maxlen=MOST_ERRORS_REMEMBERED)

    @cached_property
    def recorded_errors(self) -> deque[tuple[BaseException, str]]:
        """The latest errors that calls have raised as their answers, each with its call's key."""
        return deque(maxlen=MOST_ERRORS_REMEMBERED)

    def label_for(self, activity: str, entry: Entry | None) -> str:
        """What the engine shows a call as. One that has begun unasked works that out itself."""
        calls = self.task.labels.get(activity, 0)
        label = entry.site.label if entry and entry.site else label_of(activity, calls)
        if label == label_of(activity, calls) and self.replayed:
            self.task.labels[activity] = calls + 1
        return label

    def perform(self, request: Any) -> Any:
        if request is WHICH_BRANCHES:
            return None
        if isinstance(request, Invoke):
            return self._invoke(request.call)
        try:
            if type(request) is tasks.EndActivity and self._may_yield():
                return self._end_or_yield(request)
            return self.session.perform(request)
        finally:
            self._note_answer()

    async def perform_async(self, request: Any) -> Any:
        if request is WHICH_BRANCHES:
            return self.branches()
        if hasattr(request, "cr_await"):
            return await request
        self.busy += 1
        outside = branch_scope.set(None) if isinstance(request, Invoke) else None
        try:
            if outside is None:
                return await self.session.perform_async(request)
            self.check_may_act()
            result = request.call()
            return await result if hasattr(result, "__await__") else result
        finally:
            self.busy -= 1
            if outside is None:
                self._note_answer()
            else:
                with contextlib.suppress(ValueError):  # it is being closed, in another context
                    branch_scope.reset(outside)
            if self.scope.branches is not None and not self.scope.branches.loop.is_closed():
                self.scope.branches.check()

    def branches(self) -> "Branches | None":
        """The step's branches on the running event loop, if there is one."""
        import asyncio

        from perdure._step.branches import Branches

        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return None
        if self.scope.branches is None or self.scope.branches.loop is not loop:
            self.scope.branches = Branches(self, loop)
        return cast(Branches, self.scope.branches)

    def tell(self, request: tasks.JournalRequest) -> None:
        self.session.tell(request)

    def fetch(self, value: Value) -> Op[bytes]:
        return value if isinstance(value, bytes) else (yield tasks.ReadBlob(value))

    def load(self, value: Value) -> Op[Any]:
        return self.session.decode((yield from self.fetch(value)))

    def check_open(self) -> None:
        """Raise again in a step that has swallowed its suspension."""
        if self.session.cut_short_as is not None or self.is_unwinding:
            self.is_unwinding = True
            raise Interrupted

    def check_may_act(self) -> None:
        if not self.session.may_act:
            self.session.interrupt(tasks.Killed())

    def matched(self, kind: str, names: tuple[str, ...], digest: bytes = b"") -> Op["DurableCall"]:
        """Begin a call that is found by what it is: any of a function's, and a step's activity."""
        self.check_open()
        if self.task.has_earlier_calls:
            yield from self.read_earlier_calls()
        branches: Branches | None = yield WHICH_BRANCHES
        in_order = self.is_sequential and branches is None
        wanted, matcher = Wanted(kind, names, digest, last_call.get()), self.matcher
        with self.lock:
            found = matcher.next_in_order(wanted) if in_order else matcher.exact(wanted)
            if self.earlier is not None and not in_order:
                found = self.earlier_in_place_of(wanted, cast(str | None, found))
            is_decided = in_order or found is not None or matcher.is_new(wanted)
            if not is_decided and branches is None and matcher.contradicts_branch(wanted):
                found = matcher.settle(wanted)
            if isinstance(found, tasks.Missing):
                self.session.interrupt(found)
            if found is None and self.replayed and len(self.claimed) >= MOST_CALLS:
                raise StepMisuse(
                    f"the function has made {MOST_CALLS} durable calls, which is the limit; "
                    "return Continue(state) now and then, which begins an empty journal"
                )
            key = self.claim(wanted, found) if is_decided or branches is None else None
        if key is None:
            assert branches is not None
            key = cast(str, (yield branches.match(wanted)))
        if not in_order:
            last_call.set(key)
        call = DurableCall(self, key, Site(self.replayed, digest, "", wanted.after), branches)
        earlier = call.earlier
        differs = earlier and earlier.answer and earlier.site.digest != digest
        if differs and not self.task.accepted_until:
            self.session.interrupt(other_arguments(wanted))
        return call

    def keyed(self, keys: list[str], digest: bytes) -> Op["DurableCall"]:
        """Begin a call of a graph's step, which has a key for its name and one for each alias."""
        earlier = (yield from self.read_earlier_calls()) if self.task.has_earlier_calls else None
        known = self.entries, () if earlier is None else earlier.by_key
        key = next((key for each in known for key in keys if key in each), keys[0])
        self.claimed.add(key)
        return DurableCall(self, key, Site(digest=digest), (yield WHICH_BRANCHES))

    def suspend(self, outcome: tasks.Suspended) -> None:
        """End this execution. It returns only in a function that was parked, and can go on."""
        if self.park is None or not self.park(outcome):
            self.session.interrupt(outcome)

    def read_earlier_calls(self) -> Op[EarlierCalls]:
        """In a retry, what the run before it had called in this round."""
        if self.earlier is None:
            calls = msgspec.convert(
                (yield tasks.ReadEarlierCalls()), dict[str, EarlierCall], from_attributes=True
            )
            self.earlier = self.earlier or EarlierCalls(calls)
        return self.earlier

    def _may_yield(self) -> bool:
        """Whether this is a plain function, in one call only, that costs little to replay."""
        return self.is_sequential and len(self.pending) == 1 and len(self.claimed) < PARK_FROM

    def _end_or_yield(self, end: tasks.EndActivity) -> Any:
        """Tiny tasks queue up in a worker. Were each to wait there, none would share a commit."""
        session, began = self.session, time.perf_counter()
        if session.holds_up_others and isinstance(end.outcome, tasks.Returned):
            session.interrupt(tasks.Yielded(end.key, end.outcome))
        answer = session.perform(end)
        session.waits += 1
        session.seconds_waited += time.perf_counter() - began
        return answer

    def _invoke(self, call: Callable[[], Any]) -> Any:
        self.check_may_act()
        inside = copy_context() if self.replayed else None
        if inside is not None:
            inside.run(branch_scope.set, None)
            call = partial(inside.run, call)
        result = call() if self.call_outside is None else self.call_outside(call)
        if hasattr(result, "cr_await"):
            result.close()
            raise StepMisuse("ctx.once was given an async function; use await ctx.aio.once")
        return result

    def _note_answer(self) -> None:
        if self.session.changes:
            self.take_in_changes()


class DurableCall:
    """One call, from its claim until it returns. Use it as a context manager."""

    __slots__ = ("_journal", "branches", "earlier", "key", "site")

    def __init__(self, journal: Journal, key: str, site: Site, branches: "Branches | None") -> None:
        self._journal, self.key, self.site, self.branches = journal, key, site, branches
        self.earlier: EarlierCall | None = None  # the same call, in the run that is retried
        if journal.earlier is not None and key not in journal.entries:
            self.earlier = journal.earlier.by_key.get(key)
        if self.earlier is not None:
            self.site = replace(site, salt=self.earlier.site.salt)

    def __enter__(self) -> Self:
        if self.branches is not None:
            self.branches.began(self.key)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        journal, session = self._journal, self._journal.session
        journal.pending.discard(self.key)
        if self.branches is None or kind is GeneratorExit:
            return
        self.branches.ended(self.key)
        was_cancelled = kind is not None and issubclass(kind, sys.modules["asyncio"].CancelledError)
        is_own_doing = not (session.cut_short_as or session.cancelled)
        if was_cancelled and is_own_doing and not (self.entry and self.entry.cancelled):
            journal.cancel(self.key)

    @property
    def entry(self) -> Entry | None:
        return self._journal.entries.get(self.key)

    @property
    def idempotency_key(self) -> str:
        entry = self.entry
        salt = (self.site if entry is None or entry.site is None else entry.site).salt
        return fingerprint(self._journal.task, self.key, *([salt] if salt else []))

    def keep_answer(self, activity: str | None = None, undo: UndoCall | None = None) -> Op[None]:
        """In a retry, take the answer that the call had before, if that still stands."""
        if self.earlier is not None and self.earlier.answer is not None:
            site = replace(self.site, nonce=self.earlier.site.nonce)
            yield tasks.KeepAnswer(self.key, site, self.earlier.answer, activity, undo)

    def raises(self, error: E) -> E:
        """Note that this error is the call's recorded answer, and give it back."""
        self._journal.recorded_errors.append((error, self.key))
        return error

    def until(
        self, is_enough: Callable[[Entry], bool], opening: tasks.OpenCall | None = None
    ) -> Op[Entry]:
        """Wait for the entry to change. `opening` records the call, if this suspends the step."""
        journal = self._journal
        while (entry := self.entry) is None or entry.cancelled or not is_enough(entry):
            journal.check_open()
            if self.branches is not None:
                must_reopen = yield self.branches.entry_changed(self.key)
            elif not (must_reopen := entry is not None and entry.cancelled):
                journal.suspend(tasks.Suspended(journal.seen, opening))
            if must_reopen:
                yield tasks.ReopenCall(self.key)
        return entry

    def answer(
        self, opening: tasks.OpenCall | None = None, known: bytes | None = None
    ) -> Op[tuple[Entry, bytes | None]]:
        """Wait for the answer and for its turn. `known` is its value, if the caller has that."""
        journal = self._journal
        entry = yield from self.until(attrgetter("is_answered"), opening)
        value = entry.value if entry.verdict is None else entry.verdict.result
        encoded = known if known or value is None else (yield from journal.fetch(value))
        if self.branches is not None and journal.replayed:
            yield self.branches.turn(self.key)
        return entry, encoded

    def catch_up(self) -> Op[None]:
        """Before work that was begun is done again, let the other branches claim their entries."""
        if self.branches is not None and self._journal.is_behind:
            yield self.branches.caught_up(self.key)

    def wait_for_room(self, queue: QueueSpec | None) -> Op[None]:
        """An activity may not begin yet: its queue is full, or its run is to stop."""
        if self.branches is not None:
            yield self.branches.room_in(queue)
        else:
            # It cuts other branches short, and one of those could take the place every time.
            seen = self._journal.seen
            self._journal.suspend(tasks.Suspended(seen, None, True, queue, queued_call=self.key))
