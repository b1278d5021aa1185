"""The commands that list, pause, resume and trigger schedules."""

import click

from perdure._cli.control import report_new
from perdure._cli.invocation import Group, Invocation, pass_invocation
from perdure._cli.output import Row, Status, note, shortened, when
from perdure._client import inspection
from perdure.actors.protocol.views import ScheduleInfo

HEADINGS = ("ID", "WORKFLOW", "ACCOUNT", "CRON", "ZONE", "NEXT", "SKIPPED", "LAST RUN")

id_argument = click.argument("schedule_id", metavar="ID")


@click.group(cls=Group, invoke_without_command=True, subcommand_metavar="[COMMAND ID]")
@pass_invocation
def schedules(invocation: Invocation) -> None:
    """List the cron schedules, or pause, resume or trigger one."""
    if click.get_current_context().invoked_subcommand is None:
        with invocation.connect() as client:
            invocation.list(client.schedules(), HEADINGS, _row)
            if locked := inspection.locked_schedules(client):
                names = shortened(", ".join(f"{s.id} ({s.account})" for s in locked), 2000)
                note(f"these skip their ticks, since their accounts are locked: {names}")


@schedules.command()
@id_argument
@pass_invocation
def pause(invocation: Invocation, schedule_id: str) -> None:
    """Start no run at a schedule's ticks until it is resumed."""
    with invocation.connect() as client:
        client.pause_schedule(schedule_id)
    invocation.report({"id": schedule_id, "paused": True}, f"paused {schedule_id}")


@schedules.command()
@id_argument
@pass_invocation
def resume(invocation: Invocation, schedule_id: str) -> None:
    """Let a paused schedule go on from its next tick."""
    with invocation.connect() as client:
        client.resume_schedule(schedule_id)
    invocation.report({"id": schedule_id, "paused": False}, f"resumed {schedule_id}")


@schedules.command()
@id_argument
@pass_invocation
def trigger(invocation: Invocation, schedule_id: str) -> None:
    """Start a run of a schedule now, and print its id."""
    with invocation.connect() as client:
        report_new(invocation, client, client.trigger_schedule(schedule_id))


def _row(s: ScheduleInfo) -> Row:
    due = Status("paused") if s.paused else when(s.next_at)
    return s.id, s.workflow, s.account, s.cron, s.tz, due, s.skipped, s.last_run
