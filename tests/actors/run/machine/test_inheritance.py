from perdure.actors.run.machine.inheritance import for_checkpoint, for_retry, place
from perdure.actors.run.machine.partial_work import Past
from perdure.storage.schema import events as e
from perdure.storage.schema.events import Inherited
from tests.actors.run.machine.tools import (
    CANCELLED,
    CHAIN,
    CLEANING_UP,
    COLLECTING,
    EXPANDED,
    MAP,
    PAIR,
    SAGA,
    UNDOABLE_MAP,
    began,
    decided,
    done,
    failed,
    fold,
    skipped,
    start,
)
from tests.actors.tables import table

SALT = 7
KEPT, ANEW = Inherited(b"value"), Inherited(salt=SALT)
UNDONE = [began(0), done(0), *CLEANING_UP, began(2), done(2)]
ONE_ITEM_FAILED = [*EXPANDED, done(2, b"first"), failed(3)]

# fmt: off
CHECKPOINTS = {
    "holds results and skips": (
        CHAIN, [done(0), skipped(1), failed(2)], {"a": KEPT, "b": Inherited(skipped=True)}),
    "leaves out what was undone": (SAGA, UNDONE, {}),
    "keeps a step whose undo has not begun": (SAGA, UNDONE[:-2], {"a": KEPT}),
    "leaves out the step that ended the run early": (
        CHAIN, [done(0), done(1), decided(CANCELLED, by=1)], {"a": KEPT}),
    "leaves out an unfinished map": (MAP, [*EXPANDED, done(2)], {"a": KEPT}),
    "keeps a map's items for their undo": (
        UNDOABLE_MAP, [*EXPANDED, done(2), done(3), done(1)],
        {"a": KEPT, "each": Inherited(b"value", arguments=[b"x", b"y"])}),
}

# A step that is left out runs again under its old idempotency key. One that is ANEW gets a new key.
RETRIES = {
    "finishes what failed, under the same keys": (CHAIN, [done(0), failed(1)], None, {"a": KEPT}),
    "redoes all from the step that it is rewound to": (
        CHAIN, [done(0), done(1), done(2)], 1, {"a": KEPT, "b": ANEW, "c": ANEW}),
    "redoes what was undone": (SAGA, UNDONE, None, {"a": ANEW}),
    "runs the step that ended the run early": (
        CHAIN, [done(0), done(1), decided(CANCELLED, by=1)], None, {"a": KEPT}),
    "keeps the salts of an earlier retry": (
        PAIR, [start(inherited={0: Inherited(salt=3), 1: Inherited(salt=3)}), done(0), failed(1)],
        None,
        {"a": Inherited(b"value", salt=3), "b": Inherited(salt=3)}),
    "keeps a map's completed items": (
        MAP, [*ONE_ITEM_FAILED, failed(1)], None,
        {"a": KEPT, "each": Inherited(items={0: b"first"})}),
    "runs the items whose errors were collected": (
        COLLECTING, [*ONE_ITEM_FAILED, done(1)], None,
        {"a": KEPT, "each": Inherited(items={0: b"first"})}),
    "keeps no item if the list is made again": (
        MAP, [*ONE_ITEM_FAILED, failed(1)], 0, {"a": ANEW, "each": ANEW}),
    "keeps inherited items that it never reached": (
        MAP, [start(inherited={1: Inherited(items={1: b"old"})}), done(0),
              e.RunDecided(1, CANCELLED)],
        None, {"a": KEPT, "each": Inherited(items={1: b"old"})}),
}
# fmt: on


@table(CHECKPOINTS)
def test_a_checkpoint(plan, log, expected):
    assert for_checkpoint(fold(plan, log), bytes) == expected


@table(RETRIES)
def test_a_retry(plan, log, rewind, expected):
    past, from_step = (
        Past(fold(plan, log), {}, {}),
        None if rewind is None else plan.steps[rewind].name,
    )
    assert for_retry(past, from_step, SALT, bytes) == expected


def test_what_is_carried_is_stored_anew_and_a_step_that_is_gone_is_dropped():
    item, argument = b"i" * 2000, b"a" * 2000  # small ones are never stored apart
    inherited = {"gone": KEPT, "b": Inherited(b"r", items={0: item}, salt=3, arguments=[argument])}
    stored = Inherited(b"R", False, {0: item.upper()}, 3, [argument.upper()])
    assert place(inherited, PAIR, bytes.upper) == {1: stored}
