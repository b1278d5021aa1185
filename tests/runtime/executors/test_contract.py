from tests.runtime.executors.contract import Contract
from tests.runtime.executors.support import COMMAND_EXAMPLE


class TestProcesses(Contract):
    source = "import perdure; executor = perdure.ProcessExecutor(4)"


class TestThreads(Contract):
    source = "import perdure; executor = perdure.ThreadExecutor()"
    can_kill = False


class TestTheExampleInTheDocs(Contract):
    source = COMMAND_EXAMPLE
