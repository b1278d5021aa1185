import pytest
from jupyter_client import KernelManager

from tests.support import DEADLINE

CELL = """
from dataclasses import dataclass
from perdure import ActorSystem, Workflow

@dataclass
class Price:
    net: int

    def gross(self):
        return self.net + {tax}

pricing = Workflow("pricing")

@pricing.step
def quote(ctx):
    ctx.wait("go")
    return Price(ctx.input.gross() * {factor})
"""


@pytest.fixture
def run_cell(tmp_path, nothing_leaks, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"), ip="127.0.0.1")
    manager.start_kernel(cwd=tmp_path)
    kernel = manager.client()
    kernel.start_channels(hb=False)

    def run_cell(source):
        messages = []
        reply = kernel.execute_interactive(source, timeout=DEADLINE, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        streams = (each["content"] for each in messages if each["msg_type"] == "stream")
        return "".join(stream["text"] for stream in streams if stream["name"] == "stdout")

    try:
        kernel.wait_for_ready(2 * DEADLINE)
        yield run_cell
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_running_a_cell_again_replaces_the_workflows_code(run_cell):
    opening = "system = ActorSystem('state', [pricing])\n"
    quoting = "run = system.start(pricing, Price(10)); run.send('go'); print(run.result())"
    assert run_cell(CELL.format(tax=1, factor=1) + opening + quoting) == "Price(net=11)\n"
    run_cell("earlier = system.start(pricing, Price(100)); earlier.wait()")

    assert run_cell(CELL.format(tax=2, factor=2) + quoting) == "Price(net=24)\n"
    # The cell that opens the system runs again too, and the first one was never closed.
    assert run_cell(CELL.format(tax=3, factor=3) + opening + quoting) == "Price(net=39)\n"

    finishing = "await earlier.aio.send('go'); print(await earlier.aio.result() == Price(309))"
    assert run_cell(finishing) == "True\n"
