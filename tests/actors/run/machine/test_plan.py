from itertools import permutations

from tests.actors.run.machine.tools import DIAMOND, PAIR, SAGA, graph
from tests.actors.tables import assert_has, table

# fmt: off
LOOK_UPS = {
    "roots come after nothing": (PAIR, {"roots": [0, 1], "position": {"a": 0, "b": 1}}),
    "children mirror `after`": (DIAMOND, {"children": [[1, 2], [3], [3], []], "has_undo": False}),
    "an undoable step gives the plan an undo": (SAGA, {"has_undo": True}),
}

DESCENDANTS = {
    "of the root are all the steps": ({0}, {0, 1, 2, 3}),
    "of a branch leave out its sibling": ({1}, {1, 3}),
    "of nothing are nothing": (set(), set()),
}
# fmt: on


@table(LOOK_UPS)
def test_a_plan_indexes_its_graph(plan, expected):
    assert_has(plan, expected)


@table(DESCENDANTS)
def test_the_descendants(steps, expected):
    assert DIAMOND.with_descendants(steps) == expected


def test_ancestry_does_not_depend_on_what_was_asked_before():
    ancestors = {(0, 1), (0, 2), (0, 3), (1, 3), (2, 3)}
    pairs = [(above, below) for above in range(4) for below in range(4)]
    for questions in permutations(pairs, 3):
        plan = graph(*DIAMOND.steps)
        assert {pair for pair in questions if plan.is_ancestor(*pair)} == ancestors & {*questions}
