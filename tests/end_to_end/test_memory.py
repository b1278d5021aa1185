import gc
import weakref

from perdure import ActorSystem, Queue, Workflow
from tests.support import eventually


def test_a_closed_system_is_freed_although_steps_were_waiting(directory):
    def step(ctx):
        pass

    wf = Workflow("held")
    wf.step(step, executor="threads", queue=Queue("hourly", rate=1, per=3600))
    with ActorSystem(directory, [wf]) as system:
        system.start_many(wf, range(3))[0].wait()
    code = weakref.ref(step)
    del step, wf, system

    def is_freed():
        gc.collect()
        return code() is None

    eventually(is_freed, timeout=10)
