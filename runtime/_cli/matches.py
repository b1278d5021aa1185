"""Acts on all the runs that match filters, once a person has seen how many they are."""

from collections import Counter
from typing import TYPE_CHECKING

from perdure._cli import output, run_views, why
from perdure._cli.exits import Exit, as_problem
from perdure._cli.filters import Filters
from perdure._cli.invocation import Invocation, confirm
from perdure._client import bulk

if TYPE_CHECKING:
    from perdure import Client


def act_on_matches(
    invocation: Invocation, action: bulk.Action, filters: Filters, *, yes: bool
) -> Exit:
    """Print a line for each run that was acted on. The first refusal gives the exit code."""
    import asyncio

    from perdure._client.filters import query_for

    queries = [query_for(**arguments) for arguments in filters.by_status()]
    verb = type(action).__name__
    with invocation.connect() as client:
        selection = asyncio.run(bulk.select(client, action, queries))
        output.note(_summary(len(selection.runs), selection.skipped))
        run_views.note_locked_accounts(client, filters.others.get("account"))
        if not selection.runs:
            return Exit.OK
        if not yes:
            confirm(
                f"{verb} {output.counted(len(selection.runs), 'run')}?",
                unasked=f"{verb.lower()} with filters asks first",
                declined="nothing was changed",
            )
        code = asyncio.run(_apply(invocation, client, selection))
        if action.oldest_first and not client.stats().hosted:
            output.note(f"{why.NO_HOST}; the runs go on when one starts")
        return code


def _summary(chosen: int, skipped: Counter[str]) -> str:
    matches = chosen + skipped.total()
    summary = f"{output.counted(matches, 'run')} {'matches' if matches == 1 else 'match'}"
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
    return f"{summary}; skipping {reasons}" if skipped else summary


async def _apply(invocation: Invocation, client: "Client", selection: bulk.Selection) -> Exit:
    code, changed = Exit.OK, 0
    async for run_id, result, refusal in bulk.apply(client, selection):
        if refusal is not None:
            output.note(f"{run_id}: {refusal}")
            code = code or as_problem(refusal).code
        elif result is None:
            changed += 1
        elif result.id != run_id:
            data = {"id": result.id, "retry_of": run_id}
            invocation.report(data, f"{run_id} is retried as {result.id}")
        else:
            invocation.report(*run_views.status_report(run_id, result.status, result.reason))
    if changed:
        output.note(f"skipped {output.counted(changed, 'run')} that had changed meanwhile")
    return code
