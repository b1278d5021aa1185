"""Pydantic AI's own suite for durable engines, on a real directory.

Its agents count their calls in memory, so the workflow runs on the executor "threads".
"""

import re
from collections import defaultdict
from contextlib import contextmanager
from uuid import uuid4

import pytest
from pydantic_ai.durable_exec.conformance import CONCURRENT_UNITS, DurableEngineSuite, EngineRun

from perdure import ActorSystem, Retry, current, workflow
from perdure.pydantic_ai import PerdureDurability
from tests.support import DEADLINE, ROOT, eventually


class Engine:
    """Recovers a run in a new system: from its whole store, or from a backup taken on the way."""

    name = "Perdure"

    def __init__(self, folder):
        self._folder, self._agents, self._backups = folder, {}, defaultdict(list)
        self._after_each_unit = None

    def durability(self):
        engine = self

        class Observed(PerdureDurability):
            def get_durable_operation_backend(self):
                backend = super().get_durable_operation_backend()
                execute = backend.execute

                async def execute_and_tell(**operation):
                    result = await execute(**operation)
                    engine._after_each_unit()
                    return result

                backend.execute = execute_and_tell
                return backend

        return Observed(model_options={"retry": Retry(delay=0)})

    async def run(self, agent, prompt):
        def back_up():
            self._backups[id].append(self._folder / uuid4().hex)
            system.backup(self._backups[id][-1])

        self._agents[id := uuid4().hex] = agent
        self._after_each_unit = back_up
        with self._opened(id, self._folder / id) as (system, outputs):
            return self._finished(system.start("converse", prompt, id=id), outputs)

    async def recover(self, run, *, after=None):
        self._after_each_unit = lambda: None
        path = self._folder / run.id if after is None else self._backups[run.id][after - 1]
        with self._opened(run.id, path) as (system, outputs):
            if after is None:
                system.run(run.id).send("replay")
            return self._finished(system.run(run.id), outputs)

    @contextmanager
    def _opened(self, id, path):
        agent, outputs = self._agents[id], []

        @workflow(name="converse", executor="threads")
        async def converse(prompt):
            try:
                outputs.append((await agent.run(prompt)).output)
            except Exception as error:
                outputs.append(error)
            while True:
                await current().aio.wait("replay")

        with ActorSystem(path, [converse]) as system:
            yield system, outputs

    def _finished(self, run, outputs):
        eventually(lambda: outputs or run.status == "blocked")
        info = eventually(lambda: (info := run.info()).status != "running" and info, DEADLINE)
        assert info.status == "waiting", info
        prefix, units = f"{self._agents[run.id].name}__", defaultdict(list)
        for label, step in info.steps.items():
            if label.startswith(prefix):
                units[step.status].append(re.sub(r"#\d+$", "", label.removeprefix(prefix)))
        return EngineRun(run.id, outputs[-1], units["completed"], failed=units["failed"])


ECHO = "function_toolset__echo.call_tool:echo"


class TestPerdure(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, tmp_path, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")  # so that none is skipped
        return Engine(tmp_path)

    def model_request_unit(self, name):
        return "model.request"

    def expected_units(self, name):
        """Stored runs are matched by these names."""
        return {"Toolset": [ECHO], "Instrumentation": [ECHO]}.get(name)


def test_the_docs_list_every_case():
    table = re.findall(
        r"^\| `([\w.]+)` \| passes", (ROOT / "docs/pydantic-ai.md").read_text(), re.M
    )
    assert sorted(table) == sorted([*TestPerdure.cases, *TestPerdure.scenarios, CONCURRENT_UNITS])
    assert not TestPerdure.support
