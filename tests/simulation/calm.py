"""The faults stop, each run gets just the help that it says it needs, and all must finish."""

from tests.simulation.violation import Violation

MOST_TICKS = 5_000


def finish(world, callers):
    world.next_mishap = world.hook_fails = lambda: None
    world.next_bug, world.transport.loss_rate = None, 0.0
    world.crashes_due.clear()
    for job in world.workers.jobs.values():
        job.frozen = False
    if world.host.passive:
        world.restart()
    for name in world.missing:
        world.transport.begin(callers.register(name))
    helping = set()
    for _ in range(MOST_TICKS):
        if not world.host.has_work and not world.workers.jobs:
            for need in [need for need in _needs(world, callers) if need not in helping]:
                helping.add(need)
                world.transport.begin(_help(helping, need))
            if world.is_still and not world.transport.busy:
                break
        world.tick()
    else:
        raise Violation("G6", f"it never came to rest; unfinished are {world.audit.unclosed()}")
    if unfinished := world.audit.purges.unfinished():
        raise Violation("G7", f"{unfinished} never ended")
    if unfinished := world.audit.unclosed():
        raise Violation("G6", f"{unfinished} never finished")
    world.audit.check_at_end()


async def _help(helping, need):
    call, *arguments = need
    await call(*arguments)
    helping.remove(need)


def _needs(world, callers):
    audit = world.audit
    for schedule in audit.stored.schedules():
        yield world.system.unschedule, schedule.id
    for account, holders in audit.purges.holders.items():
        if "operator" in holders:
            yield callers.release_gate, account
    for trail in audit.unclosed():
        if not trail.record.quarantined and _needs_a_person(trail):
            yield callers.cancel, trail  # a resume might get it no further
        elif trail.paused or trail.blocked or trail.record.quarantined:
            yield callers.resume, trail
        elif not audit.purges.holders.get(trail.record.account):
            for node in trail.resting_nodes():
                if node.wait is not None and node.wait.input is not None and node.until is None:
                    yield callers.send, trail, node.wait.input
                    break


def _needs_a_person(trail):
    is_in_doubt = "nobody knows whether that work stands" in (trail.record.reason or "")
    return is_in_doubt or any(node.is_exhausted for node in trail.live_nodes())
