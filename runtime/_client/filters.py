"""The filters of `runs` and `count`, checked and turned into the engine's query."""

from datetime import datetime
from typing import Any, TypeAlias

from perdure._base import checks as check
from perdure._client.run import Run
from perdure._define.functions import Bindable, Definition, definition_of
from perdure._define.workflow import Workflow
from perdure.actors.protocol.queries import ListRuns
from perdure.actors.protocol.views import microseconds
from perdure.storage.schema.events import RunStatus

AnyWorkflow: TypeAlias = Workflow[Any, Any] | Bindable | str


def query_for(
    status: RunStatus | str | None = None,
    workflow: AnyWorkflow | None = None,
    account: str | None = None,
    before: Run[Any] | None = None,
    tags: object = None,
    parent: Run[Any] | str | None = None,
    retry_of: Run[Any] | str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> ListRuns:
    named = definition_of(workflow) or workflow
    name = named.name if isinstance(named, Workflow | Definition) else named
    return ListRuns(
        None if status is None else RunStatus(check.one_of("status", status, list(RunStatus))),
        check.optional_name("workflow", name),
        check.optional_name("account", account),
        None if before is None else check.typed("before", before, Run)._number(),
        check.tags(tags),
        _id_of("parent", parent),
        _id_of("retry_of", retry_of),
        None if since is None else microseconds(check.aware_time("since", since)),
        None if until is None else microseconds(check.aware_time("until", until)),
        # Older runs can only belong to a deleted run that had the same id.
        max((run._ref.number for run in (parent, retry_of) if isinstance(run, Run)), default=0),
    )


def _id_of(what: str, run: object) -> str | None:
    if not isinstance(run, Run | str | None):
        raise TypeError(f"{what} must be a Run or a run's id, not {type(run).__name__}")
    return run.id if isinstance(run, Run) else check.optional_name(what, run)
