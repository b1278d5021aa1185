"""What a run has gathered does not make its next input or wait cost more."""

import pytest

from perdure import Workflow
from perdure.testing import SimulatedSystem


@pytest.mark.parametrize("names", [1, 1000], ids=["one name", "many names"])
def test_a_send_folds_one_event_however_much_is_unread(work, names):
    deaf = Workflow.sequence("deaf", [lambda ctx: ctx.wait("other")])
    with SimulatedSystem() as system:
        runs = system.start_many(deaf, range(2))
        for number in range(700):
            if number == 20:
                work.clear()
            for run in runs:
                run.send(f"note {number % names}", number)

        assert work["folded"] == 2 * 680
        assert sum(runs[0].info().unread.values()) == 700


def test_a_long_journal_in_a_later_step_is_not_read_again_for_each_send(work):
    def remember(ctx):
        for number in range(300):
            ctx.once(str(number), str, number)
        ctx.wait("other")

    with SimulatedSystem() as system:
        run = system.start(Workflow.sequence("later", [lambda ctx: None, remember]))
        run.wait()
        work.clear()
        for number in range(10):
            run.send("note", number)

        assert work["folded"] == 10
