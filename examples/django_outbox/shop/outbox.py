"""Starting a run if, and only if, a database transaction commits.

A row is deleted only after its run is on disk, and its id is the run's. So after a crash at any
point the row is relayed again, and that either starts the run or finds it started.
"""

from functools import cache

from django.conf import settings
from django.db import transaction

import perdure
from shop.models import Outbox
from shop.workflows import fulfil

WORKFLOWS = {workflow.name: workflow for workflow in [fulfil]}


def start_on_commit(workflow: perdure.Workflow, input: object) -> None:
    row = Outbox.objects.create(workflow=workflow.name, input=input)
    # Only to save time: `run_workflows` relays whatever this does not.
    transaction.on_commit(lambda: relay(connection(), row), robust=True)


def relay(system: perdure.Client, row: Outbox) -> None:
    system.start(WORKFLOWS[row.workflow], row.input, id=str(row.run_id))
    row.delete()


@cache
def connection() -> perdure.Client:
    return perdure.connect(settings.PERDURE_DIR)
