"""The commands that create runs: a start, and the retry of a closed run."""

from msgspec.structs import replace

from perdure.actors.accounts import Accounts
from perdure.actors.handlers import busy
from perdure.actors.handlers.lookups import require_closed, require_run
from perdure.actors.protocol import commands
from perdure.actors.protocol.errors import AlreadyRetried, BadArgument, NotMigrated, RunConflict
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.log import start_of
from perdure.actors.run.messages import NewRun, check_same_run
from perdure.actors.run.registry import RunRegistry
from perdure.actors.run.retries import Retries
from perdure.storage import attribute_index
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Store
from perdure.storage.table import u64


class Starter:
    """Each command names its runs' ids, so one that comes again finds them and starts nothing."""

    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        accounts: Accounts,
        runs: RunRegistry,
        retries: Retries,
    ) -> None:
        self._store, self._catalog, self._accounts, self._runs = store, catalog, accounts, runs
        self._retries = retries

    def start(self, start: commands.Start) -> commands.Started:
        """Start all of the runs, or none."""
        runs = self._runs
        graph = start.graph or self._catalog.resolve(start.workflow)
        if start.has_arguments and not self._catalog.plan(graph).is_function:
            raise BadArgument(
                f"{start.workflow!r} is a graph, which takes one input, not arguments"
            )
        space = self._accounts.space_to_write(start.account)
        numbers: dict[str, int] = {}
        inputs: dict[str, bytes] = {}
        differing: dict[int, bytes] = {}
        for position, (run_id, sent) in enumerate(zip(start.ids, start.inputs, strict=True)):
            encoded = sent
            if (record := runs.find(run_id)) is not None:
                check_same_run(record, start.workflow, start.account)
                numbers[run_id] = record.number
                encoded = self._store.fetch(u64(record.number), start_of(self._store, record).input)
            if inputs.setdefault(run_id, encoded) != sent:
                differing[position] = inputs[run_id]
        if differing:
            return commands.Started([], differing)
        if start.busy == "join" and not numbers:
            if (joined := busy.join(self._store, start, space)) is not None:
                return commands.Started([joined.number], {}, joined.id)
        elif start.busy == "replace" and not numbers:
            busy.replace(self._store, runs, start, space)
        for run_id, encoded in inputs.items():
            if run_id not in numbers:
                run = NewRun(run_id, graph, encoded, start.account, space, start.priority)
                run.trace, run.inherited, run.tags = start.trace, start.inherited, start.tags
                run.serial_key, run.delay = start.serial_key, start.delay
                numbers[run_id] = runs.create(run).number
        return commands.Started([numbers[run_id] for run_id in start.ids], {})

    def retry(self, retry: commands.Retry) -> RunRecord:
        store = self._store
        old = require_closed(require_run(store, retry.run), "retried")
        if (existing := self._runs.find(retry.id)) is not None:
            check_same_run(existing, old.workflow, old.account)
            is_related = start_of(store, existing).nonce == start_of(store, old).nonce
            if existing.number <= old.number or not is_related:
                raise RunConflict(f"run {retry.id!r} is not a retry of {old.id!r}; use another id")
            return existing
        if retry.only_first and not attribute_index.is_complete(store):
            raise NotMigrated.for_("telling which runs have had a retry")
        if retry.only_first and old.retried:
            raise AlreadyRetried(f"run {old.id!r} already has a retry")
        new = self._retries.describe(old, retry.id, retry.from_step)
        if old.retried:  # this retry supersedes the others, whose work it does too
            for other in self._retries.chain(old):
                if not other.retried:
                    self._runs.amend(replace(other, retried=True))
        return self._runs.create(new)
