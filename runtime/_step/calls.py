"""The durable calls of a `Context`: the answers that a step gets again on every re-run."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple, cast

import msgspec
from msgspec.structs import replace

from perdure._base import checks as check
from perdure._base.arguments import Arguments, digest
from perdure._base.checks import Duration
from perdure._base.errors import StepMisuse, WaitTimeout
from perdure._base.exceptions import encode_likeness, raise_unless_completed
from perdure._base.ops import Op
from perdure._base.values import are_equal, describe, encode
from perdure._define.functions import Target
from perdure._define.workflow import graph_or_name
from perdure._step.current import DerivedKeys, inside_once, last_call
from perdure._step.effects import refuse_inside_once
from perdure._step.journal import DurableCall, Invoke, Journal
from perdure._step.replica import fingerprint
from perdure.actors.protocol import tasks
from perdure.actors.protocol.errors import RunConflict, TooManyTags
from perdure.actors.protocol.journal_keys import NOW, PATCH, RAISED, key_of
from perdure.storage.errors import PerdureError
from perdure.storage.schema.events import Site
from perdure.storage.schema.values import NONE, ErrorInfo


class ChildOptions(NamedTuple):
    """The options of `call` and `spawn`, as the user gave them."""

    priority: int | None = None
    serial_key: str | None = None
    id: str | None = None
    delay: Duration | None = None
    tags: Mapping[str, str] | None = None


class DurableCalls:
    """A workflow function's calls are matched to entries. A graph's step computes their keys."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._task = journal.task
        self._occurrences: dict[tuple[str, str], int] = {}
        self._failed_memos: dict[str, int] = {}  # by name, while the last try was an error

    def wait(self, name: str, timeout: Duration | None) -> Op[Any]:
        name = check.name("name", name)
        return (yield from self._take_input("wait", (name,), timeout))[1]

    def wait_any(self, names: Iterable[str], timeout: Duration | None) -> Op[tuple[str, Any]]:
        if isinstance(names, str):
            raise TypeError(f"names takes several; pass [{names!r}], or use wait")
        if not (inputs := tuple(sorted({check.name("a name", name) for name in names}))):
            raise ValueError("names must not be empty")
        return (yield from self._take_input("wait_any", inputs, timeout))

    def sleep(self, duration: Duration | datetime, name: str | None) -> Op[None]:
        delay, at = None, None
        if not isinstance(duration, datetime):
            delay = check.time_left("duration", duration)
        elif duration.utcoffset() is None:
            raise ValueError("a time to sleep until needs a time zone; pass tzinfo=datetime.UTC")
        else:
            at = duration.timestamp()
        names = (check.optional_name("name", name) or "",)
        with (yield from self._begin("sleep", names, unique=name is not None)) as call:
            opening = tasks.OpenCall(call.key, _stored(call.site), delay, at)
            yield from self._open(call, opening, may_be_over=delay is None or delay < 0)
            yield from call.answer(opening)

    def now(self) -> Op[datetime]:
        with (yield from self._begin(NOW, ("",))) as call:
            yield from call.keep_answer()
            if call.entry is None:
                yield tasks.RecordTime(call.key, _stored(call.site))
            return datetime.fromtimestamp((yield from self._value_of(call)), UTC)

    def patched(self, name: str) -> Op[bool]:
        journal, after = self._journal, last_call.get()
        self._check_may_call("patched")
        key = key_of(self._task.round, PATCH, 0, check.name("name", name))
        if key not in journal.entries and self._task.has_earlier_calls:
            earlier = yield from journal.read_earlier_calls()
            if earlier.has_passed(journal.entries, journal.claimed):
                return False
        patch, unclaimed = journal.entries.get(key), journal.matcher.oldest()
        if unclaimed is None:
            if patch is None:
                yield tasks.Remember(key, None, Site(journal.replayed, after=after))
            return True
        if patch is None:
            return False
        is_its_point = bool(after) and patch.site is not None and patch.site.after == after
        return is_its_point or patch.born < journal.entries[unclaimed].born

    def emit(self, value: bytes) -> Op[None]:
        """A workflow function's. It need not wait, since later calls commit after it."""
        with (yield from self._begin("emit", ("",))) as call:
            if call.entry is None:
                self._journal.tell(tasks.RecordOutput(call.key, call.site, value))

    def tag(self, tags: dict[str, str]) -> Op[None]:
        """A workflow function's. It waits, since the run may have no room for them."""
        with (yield from self._begin("tag", ("",))) as call:
            if call.entry is None:
                yield tasks.RecordTags(call.key, call.site, tags)
            yield from self._value_of(call)

    def once(self, name: str, fn: Callable[[], Any]) -> Op[Any]:
        name, journal = check.name("name", name), self._journal
        if not journal.replayed:
            return (yield from self._once_in_step(name, fn))
        with (yield from self._begin("once", (name,))) as call:
            known = None
            yield from call.keep_answer()
            if call.entry is None and call.branches is not None:
                journal.tell(tasks.OpenCall(call.key, call.site))  # so that its key is its own
            elif call.entry is not None and call.entry.cancelled:
                yield from call.until(lambda entry: True)
            if call.entry is None or call.entry.open:
                yield from call.catch_up()
                try:
                    known = yield from self._memo(call.idempotency_key, name, fn)
                    yield tasks.Remember(call.key, known, call.site)
                except Exception as error:
                    yield tasks.Remember(
                        call.key, encode_likeness(error), call.site, describe(error)
                    )
            entry, encoded = yield from call.answer(known=known)
        value = journal.session.decode(encoded or NONE)
        if entry.error is not None:
            raise call.raises(value)
        return value

    def call(self, target: Target, name: str | None, options: ChildOptions) -> Op[Any]:
        journal, names = self._journal, _names_of(target)
        child = spawn_of(target, options)
        label = names if name is None else (check.name("name", name),)
        begin = self._begin("call", label, _digest(target), unique=name is not None)
        with (yield from begin) as call:
            child.id = self.child_id(call.key)
            if (entry := call.entry) is None:
                call.site = replace(call.site, workflow="" if name is None else names[0])
                yield from self._start_child(call, child, names)
            elif name is not None and entry.child is not None:
                recorded = (entry.site and entry.site.workflow) or (
                    yield tasks.ReadChild(entry.child)
                )
                if recorded is not None and recorded not in names:
                    reason = (
                        f"the call named {name!r} was recorded for workflow {recorded!r}, but is "
                        f"now made of {names[0]!r}; bring the old code back, or rename the call"
                    )
                    journal.session.interrupt(tasks.Missing(reason))
            entry, encoded = yield from call.answer()
        raise_refusal(entry.error)
        assert entry.verdict is not None
        try:
            raise_unless_completed(entry.child or child.id, entry.verdict)
        except PerdureError as error:
            call.raises(error)
            raise
        return journal.session.decode(encoded or NONE)

    def spawn(self, target: Target, options: ChildOptions) -> Op[str]:
        """A graph's step spawns with its outcome, and a workflow function at the call."""
        journal, names, child = self._journal, _names_of(target), spawn_of(target, options)
        if not journal.replayed:
            ledger = journal.session.open_ledger()
            ledger.check_open("ctx.spawn")
            child.id = child.id or self.child_id(self._keys("spawn", names[0])[0])
            yield from ledger.spawns.add(child)
            return child.id
        with (yield from self._begin("spawn", names, _digest(target))) as call:
            yield from call.keep_answer()
            if call.entry is None:
                child.id = child.id or self.child_id(call.key)
                yield tasks.RecordSpawn(call.key, call.site, child)
            return cast(str, (yield from self._value_of(call)))

    def child_id(self, key: str) -> str:
        # A retry inherits the nonce, and may be given the id of a run that was deleted.
        return fingerprint(self._task, self._task.run_number, key)

    def _start_child(
        self, call: DurableCall, child: tasks.Spawn, names: tuple[str, ...]
    ) -> Op[None]:
        """In a retry, it goes on from the earlier child if it has the same workflow and input."""
        earlier, is_same = call.earlier, False
        if earlier is not None and earlier.child is not None:
            if (found := (yield tasks.ReadChildStart(earlier.child))) is not None:
                is_same = found[0] in names and are_equal(found[1], child.input)
            else:
                is_same = earlier.site.digest in (b"", call.site.digest)  # format 1 has none
                is_same &= earlier.site.workflow in ("", *names)
            if earlier.answer is not None and (is_same or earlier.must_match):
                return (yield from call.keep_answer())
        continues = earlier if is_same else None
        raise_refusal((yield tasks.CallChild(call.key, call.site, child, continues=continues)))

    def _take_input(
        self, kind: str, inputs: tuple[str, ...], timeout: Duration | None
    ) -> Op[tuple[str, Any]]:
        timeout = None if timeout is None else max(check.time_left("timeout", timeout), 0.0)
        if self._task.outcome is not None:
            raise StepMisuse("a clean-up step cannot wait: a decided run takes no input")
        with (yield from self._begin(kind, ("|".join(inputs),))) as call:
            opening = tasks.OpenCall(call.key, replace(call.site, inputs=inputs), timeout)
            yield from self._open(call, opening, may_be_over=True)
            entry, encoded = yield from call.answer(opening)
        if encoded is None:
            awaited = " or ".join(map(repr, inputs))
            message = f"no input {awaited} came in time; catch WaitTimeout to go on without"
            raise call.raises(WaitTimeout(message))
        return entry.input[0] if entry.input else inputs[0], self._journal.session.decode(encoded)

    def _open(self, call: DurableCall, opening: tasks.OpenCall, *, may_be_over: bool) -> Op[None]:
        """A step with one branch records a wait as it suspends, which saves a commit."""
        if call.entry is None and (may_be_over or call.branches is not None):
            yield replace(opening, only_if_answered=call.branches is None)

    def _value_of(self, call: DurableCall) -> Op[Any]:
        entry, encoded = yield from call.answer()
        raise_refusal(entry.error)
        return self._journal.session.decode(encoded or NONE)

    def _once_in_step(self, name: str, fn: Callable[[], Any]) -> Op[Any]:
        """Each error has an entry of its own, so that the name can be tried again."""
        journal, tries = self._journal, self._failed_memos.pop(name, 0)
        if tries:
            del self._occurrences["once", name]
        (key,) = self._keys("once", name, unique=True)
        raised = key_of(self._task.round, RAISED, tries, name)
        journal.claimed.add(key)
        if (entry := journal.entries.get(raised)) is not None:
            error = yield from journal.load(entry.value or NONE)
            self._failed_memos[name] = tries + 1
            raise error
        if (entry := journal.entries.get(key)) is not None:
            return (yield from journal.load(entry.value or NONE))
        try:
            encoded = yield from self._memo(fingerprint(self._task, key), name, fn)
        except Exception as error:
            self._failed_memos[name] = tries + 1
            yield tasks.Remember(raised, encode_likeness(error), None, describe(error))
            raise
        yield tasks.Remember(key, encoded)
        return journal.session.decode(encoded)

    def _memo(self, idempotency_key: str, name: str, fn: Callable[[], Any]) -> Op[bytes]:
        outside = inside_once.set(DerivedKeys(idempotency_key))
        try:
            result = yield Invoke(fn)
        finally:
            inside_once.reset(outside)
        return encode(f"the result of once({name!r})", result)

    def _begin(
        self, kind: str, names: tuple[str, ...], digest: bytes = b"", *, unique: bool = False
    ) -> Op[DurableCall]:
        if self._journal.replayed:
            self._check_may_call(kind)
            return self._journal.matched(kind, names, digest)
        return self._journal.keyed(self._keys(kind, *names, unique=unique), digest)

    def _keys(self, kind: str, name: str, *aliases: str, unique: bool = False) -> list[str]:
        if kind == "once":
            self._journal.check_open()
        else:
            self._check_may_call(kind)
        occurrence = self._occurrences.get((kind, name), 0)
        if unique and occurrence:
            raise StepMisuse(
                f"ctx.{kind} got the name {name!r} twice in one execution; "
                "give each call its own, such as one with the loop's index"
            )
        self._occurrences[kind, name] = occurrence + 1
        return [key_of(self._task.round, kind, occurrence, each) for each in (name, *aliases)]

    def _check_may_call(self, kind: str) -> None:
        self._journal.check_open()
        refuse_inside_once(f"ctx.{kind}")


def _digest(target: Target) -> bytes:
    if isinstance(target.input, Arguments):
        return digest(target.input.args, target.input.kwargs)
    return digest([target.input], {})


def spawn_of(target: Target, options: ChildOptions) -> tasks.Spawn:
    """A child, with an empty id unless it was given one."""
    return tasks.Spawn(
        check.optional_name("id", options.id) or "",
        graph_or_name(target.workflow),
        encode("the child's input", target.input),
        None if options.priority is None else check.integer("priority", options.priority),
        check.optional_name("serial_key", options.serial_key),
        check.optional_duration("delay", options.delay),
        options.id is not None,
        check.tags(options.tags),
    )


def _names_of(target: Target) -> tuple[str, ...]:
    if target.definition is not None:
        return target.definition.names
    graph = graph_or_name(target.workflow)
    return (graph if isinstance(graph, str) else graph.workflow,)


def _stored(site: Site) -> Site | None:
    return None if site == Site() else site


def raise_refusal(refusal: Any) -> None:
    """Raise the engine's objection to a child or a tag, if it has one."""
    if refusal is not None:
        error = msgspec.convert(refusal, ErrorInfo)
        kinds = {"RunConflict": RunConflict, "TooManyTags": TooManyTags}
        raise kinds.get(error.type, StepMisuse)(error.message)
