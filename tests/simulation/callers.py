"""The calls of hosts. Each checks, at the moment of its answer, that the disk bears it out."""

import contextlib
import itertools
from collections import Counter
from datetime import UTC, datetime

from perdure import (
    AccountLocked,
    CompletionRejected,
    NoResult,
    NotWaiting,
    PurgeConflict,
    RunCancelled,
    RunConflict,
    RunEnded,
    RunFailed,
    RunNotClosed,
    RunNotFound,
)
from perdure.actors.protocol.errors import ScheduleNotFound
from tests.simulation import probe
from tests.simulation.trail import DONE
from tests.simulation.violation import require


class Callers:
    def __init__(self, world):
        self._world, self._system, self._audit = world, world.system, world.audit
        self._serials = itertools.count(1)
        self._retries = Counter()  # by id; two that share one may get the same run
        self._contested = set()  # accounts where a release may overtake a take
        self._schedule_calls = self._schedule_calls_ended = 0

    def secret(self):
        return f"<secret {next(self._serials)}>"

    async def start(self, workflow, run_id, account=None, **options):
        secret = self.secret()
        self._audit.finding.busy[secret] = options.get("busy")
        options |= {"id": run_id, "account": account, "tags": {"input": secret, "kind": "single"}}
        with contextlib.suppress(RunConflict, probe.NotMigrated), self._gated(account):
            run = await self._system.start(workflow, secret, **options)
            trail = self._trail_of(run)
            if options.get("busy") == "join" and trail and trail.tags.get("input") != secret:
                await self._check_join(trail, workflow, secret, options)
                return trail
            same = trail is None or probe.decode(trail.start.input) == secret
            require(same, "G1", "{} has another input", trail)
            return trail

    async def _check_join(self, trail, workflow, secret, options):
        self._world.note("joined", trail)
        record, asked = trail.record, (workflow, options["account"], options["serial_key"])
        fits = (record.workflow, record.account, record.serial_key) == asked
        require(fits, "busy", "a start of {} joined {}", asked, trail)
        again = probe.number_of(await self._system.start(workflow, secret, **options))
        require(again == trail.number or trail.gone, "G2", "a join of {} came to another", trail)

    async def start_many(self, workflow, ids, account=None):
        inputs = [self.secret() for _ in ids]
        with contextlib.suppress(RunConflict), self._gated(account):
            runs = await self._system.start_many(workflow, inputs, ids=ids, account=account)
            return [self._trail_of(run) for run in runs]

    async def restore(self, trail, run_id):
        """Start another run from this one's checkpoint."""
        account, workflow = trail.record.account, trail.record.workflow
        with self._run(trail) as run, contextlib.suppress(RunConflict), self._gated(account):
            checkpoint = await run.checkpoint()
            new = await self._system.start(
                workflow, id=run_id, account=account, checkpoint=checkpoint
            )
            return self._trail_of(new)

    async def send(self, trail, name, step=None):
        value = self.secret()
        refusals = contextlib.suppress(RunEnded, NotWaiting)
        with self._run(trail) as run, refusals, self._gated(trail.record.account):
            await run.send(name, value, id=value, step=step)
            sent = value in map(probe.decode, trail.inputs)
            require(sent or trail.gone, "G1", "the input to {} is not on disk", trail)

    async def pause(self, trail):
        resumes = trail.resumes
        with self._run(trail) as run:
            await run.pause()
            holds = trail.paused or trail.resumes > resumes or trail.verdict or trail.gone
            require(holds, "G1", "the pause of {} is not on disk", trail)

    async def resume(self, trail):
        pauses = trail.pauses
        with self._run(trail) as run:
            await run.resume()
            holds = not trail.paused or trail.pauses > pauses or trail.gone
            require(holds, "G1", "the resumption of {} is not on disk", trail)

    async def cancel(self, trail, kill=False):
        reason = f"call {next(self._serials)}"
        with self._run(trail) as run:
            decided = await run.cancel(reason, kill=kill)
            if not trail.gone:
                require(trail.verdict, "G1", "the cancellation of {} is not on disk", trail)
                truthful = decided == (trail.verdict.reason == reason)
                require(truthful, "G5", "cancelling {} gave {}", trail, decided)

    async def retry(self, trail, run_id, from_step=None):
        refusals = contextlib.suppress(RunNotClosed, RunConflict)
        with self._run(trail) as run, refusals, self._gated(trail.record.account):
            self._retries[run_id] += 1
            new = self._trail_of(await run.retry(from_step, id=run_id))
            require(trail.closed_at or trail.gone, "G5", "{} was retried unclosed", trail)
            if new is not None and not trail.gone and self._retries[run_id] == 1:
                _check_carried(trail, new, from_step)
                keeps = (new.start.tags or {}, new.record.retry_of) == (trail.tags, trail.record.id)
                require(keeps and trail.record.retried, "retry", "{} is not tied to {}", new, trail)
            return new

    async def retry_now(self, trail):
        trail.hurries += 1
        with self._run(trail) as run:
            await run.retry_now()
        trail.hurries -= 1

    async def complete_step(self, trail, step):
        value = probe.decode(trail.start.input)
        trail.by_hand.add((step, value))
        refusals = contextlib.suppress(RunConflict, ValueError)  # it is not reached, or is a map
        with self._run(trail) as run, refusals, self._gated(trail.record.account):
            await run.complete_step(step, value)
            is_settled = trail.nodes[step, None].settled or trail.gone
            require(is_settled, "G1", "the settling of {!r} of {} is not on disk", step, trail)

    async def delete(self, trail):
        trail.may_be_deleted = True
        with self._run(trail) as run:
            try:
                await run.delete()
            except RunNotClosed:
                return
            require(trail.gone, "G1", "the deletion of {} is not on disk", trail)

    async def result(self, trail, timeout=10):
        with self._run(trail) as run, self._gated(trail.record.account):
            try:
                result = await run.result(timeout=timeout)
            except (RunFailed, RunCancelled) as error:
                shown = "failed" if isinstance(error, RunFailed) else "cancelled"
            except TimeoutError:
                return None
            else:
                shown = "completed"
            verdict = trail.verdict
            require(verdict and verdict.status == shown, "G1", "{} was shown as {}", trail, shown)
            if shown == "completed" and not trail.gone:
                stored = probe.decode(self._audit.stored.value(trail.number, verdict.result))
                require(result == stored, "G1", "{} was shown with another result", trail)
            return shown

    async def step_result(self, trail, step, timeout=10):
        endings = contextlib.suppress(RunFailed, RunCancelled, NoResult, TimeoutError)
        with self._run(trail) as run, endings, self._gated(trail.record.account):
            result = await run.result(step, timeout=timeout)
            node = trail.nodes[step, None]
            require(node.settled or trail.verdict, "G1", "{!r} of {} was shown early", step, trail)
            if node.result is not None and not trail.gone:
                stored = probe.decode(self._audit.stored.value(trail.number, node.result))
                require(result == stored, "G1", "{!r} of {} was shown as {}", step, trail, result)

    async def wait(self, trail, timeout=10):
        impatience = contextlib.suppress(TimeoutError)
        with self._run(trail) as run, impatience, self._gated(trail.record.account):
            return (await run.wait(timeout)).status

    async def list_runs(self, account):
        def on_disk():
            return {t.number for t in self._audit.by_id.values() if t.record.account == account}

        before = on_disk()
        with self._gated(account):
            shown = {probe.number_of(run) async for run in self._system.runs(account=account)}
            whole = before & on_disk() <= shown <= self._audit.trails.keys()
            require(whole, "G1", "the runs of {} were shown as {}", account, shown)

    async def find(self, trail, by):
        """List and count the runs of its account that share something with this one."""
        record = trail.record
        pair = min(trail.tags.items(), default=("kind", "single"))
        pair = ("kind", "single") if by == "kind" else pair
        created = datetime.fromtimestamp(record.created_at, UTC)
        if by in ("tag", "kind"):
            filters, matches = {"tags": dict([pair])}, lambda t: pair in t.tags.items()
        elif by in ("parent", "retry_of"):
            filters, matches = {by: record.id}, lambda t: getattr(t.record, by) == record.id
        else:
            filters = {by: created}

            def matches(other):
                is_later = datetime.fromtimestamp(other.record.created_at, UTC) >= created
                return is_later == (by == "since")

        def on_disk():
            runs = self._audit.by_id.values()
            return {t.number for t in runs if t.record.account == record.account and matches(t)}

        filters["account"], before = record.account, on_disk()
        with contextlib.suppress(probe.NotMigrated), self._gated(record.account):
            shown = [probe.number_of(run) async for run in self._system.runs(**filters)]
            count = await self._system.count(**filters)
            least = before & on_disk()
            most = {
                t.number
                for t in self._audit.trails.values()
                if matches(t) or ("tags" in filters and pair in t.former_tags)
            }
            is_right = least <= set(shown) <= most and shown == sorted(set(shown), reverse=True)
            require(is_right, "index", "{} gave {}, of {} to {}", filters, shown, least, most)
            require(len(least) <= count <= len(most), "index", "{} counted {}", filters, count)

    async def look(self, trail):
        with self._run(trail) as run, self._gated(trail.record.account):
            standings = trail.looks[call := object()] = [trail.standing()]
            try:
                info = await run.info()
            finally:
                del trail.looks[call]
            done = {name for name, step in info.steps.items() if step.status == "completed"}
            was_so = any(
                (info.status, done) == (s, all_done & info.steps.keys())
                for s, all_done in standings
            )
            require(was_so, "G1", "{} was shown as {}", trail, info)
            whole = [(event.number, event.kind) for event in await run.history()]
            page = [(event.number, event.kind) for event in await run.history(after=1, limit=2)]
            require(page[: len(whole[1:3])] == whole[1:3], "G1", "{} has the page {}", trail, page)

    async def follow(self, trail):
        with self._run(trail) as run, self._gated(trail.record.account):
            outputs = [output async for output in run.stream()]
            cursors = [output.cursor for output in outputs]
            require(cursors == sorted(set(cursors)), "G4", "{} repeats a cursor", trail)
            stored = list(map(probe.decode, self._audit.stored.stream(trail.number)))
            values = [output.value for output in outputs]
            require(values == stored, "G1", "the stream of {} is not what is on disk", trail)
            return values

    async def read_keys(self, account):
        with self._gated(account):
            return {key: value async for key, value in self._system.kv.scan(account=account)}

    async def purge(self, account, **options):
        purges = self._audit.purges
        with contextlib.suppress(PurgeConflict):
            job = await self._system.purge(account, **options)
            trail = purges.jobs.get(job.id)
            require(trail and trail.account == account, "G1", "purge {} is not on disk", job.id)
            return job

    async def take_gate(self, account):
        purges = self._audit.purges
        await self._system.gates.take(account, "operator")
        held = "operator" in purges.holders.get(account, ())
        require(held or account in self._contested, "G1", "the hold on {} is not on disk", account)

    async def release_gate(self, account):
        releasing = self._audit.purges.releasing
        releasing[account, "operator"] += 1
        self._contested.add(account)
        await self._system.gates.release(account, "operator")
        releasing[account, "operator"] -= 1

    async def schedule(self, schedule_id, workflow, account=None, **options):
        with self._schedule_call(), contextlib.suppress(RunConflict), self._gated(account):
            await self._system.schedule(
                schedule_id, workflow, "* * * * *", input=self.secret(), account=account, **options
            )

    async def pause_schedule(self, schedule_id, paused):
        """Pause it, or resume it. Unless another call for a schedule overlaps, that is on disk."""
        call = self._system.pause_schedule if paused else self._system.resume_schedule
        with self._schedule_call() as is_alone, contextlib.suppress(ScheduleNotFound):
            await call(schedule_id)
            holds = all(each.paused == paused for each in self._audit.stored.schedules())
            require(holds or not is_alone(), "G1", "the schedule's pause is not {}", paused)

    async def trigger_schedule(self, schedule_id):
        self._audit.triggers += 1
        with contextlib.suppress(ScheduleNotFound, AccountLocked):
            self._trail_of(await self._system.trigger_schedule(schedule_id))

    async def register(self, workflow):
        await self._world.transport.perform_async(self._world.deployment.registrations[workflow])

    async def crash_actor(self, name):
        with contextlib.suppress(RunNotFound):
            await self._world.transport.perform_async(probe.crash_call(name))

    async def use_fences(self):
        fences, key = self._system.fences, f"own {next(self._serials)}"
        tokens = await fences.issue(key, "work"), await fences.issue(key, "work")
        for token in tokens:
            self._audit.dispatches.new_token(token)
        with contextlib.suppress(CompletionRejected):
            await fences.accept(key, "work", tokens[0])
            require(False, "G4", "the superseded token {} was accepted", tokens[0])

    def _trail_of(self, run):
        number = probe.number_of(run)
        known = number in self._audit.trails or number in self._audit.fleeting
        require(known, "G1", "{} was acknowledged, but is not on disk", run)
        return self._audit.trails.get(number)

    @contextlib.contextmanager
    def _run(self, trail):
        try:
            yield probe.handle(self._world.transport, trail.record)
        except RunNotFound:
            require(trail.gone, "G1", "{} was not found", trail)

    @contextlib.contextmanager
    def _schedule_call(self):
        others_ended = self._schedule_calls_ended
        self._schedule_calls += 1
        yield lambda: self._schedule_calls == others_ended + 1
        self._schedule_calls_ended += 1

    @contextlib.contextmanager
    def _gated(self, account):
        """A call does not succeed if one purge has held the gate from before it until after."""
        before = self._audit.purges.lockouts(account)
        try:
            yield
        except AccountLocked:
            require(account is not None, "G7", "a call with no account was locked out")
        else:
            held = before & self._audit.purges.lockouts(account)
            require(not held, "G7", "a call for {} got past {}", account, held)


def _check_carried(old, new, from_step):
    """A retry keeps only what was done, and neither undone nor rewound."""
    for position, inherited in new.start.inherited.items():
        name = new.graph.steps[position].name
        if inherited.skipped or inherited.result is not None:
            undone = old.nodes[probe.UNDO + name, None].settled == "completed"
            stands = old.nodes[name, None].settled in DONE and not undone and name != from_step
            require(stands, "retry", "{} keeps {!r} of {}", new, name, old)
