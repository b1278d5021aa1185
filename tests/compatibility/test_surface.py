"""A program or a script that was written against release 28c3fd9 finds all that it calls."""

import json

import pytest

from perdure import Queue, Retry, Workflow
from tests.compatibility import surface

RELEASED = json.loads(surface.RELEASED.read_text())

# The members that public classes and handles have gained since. They too stay for good.
ADDED_MEMBERS = """
    by can_suspend compacted complete_step delay exhausted give_up_on last_run now number parent
    patched pause_schedule paused resume_schedule retry_now retry_of skipped tag tags
    trigger_schedule unread wait_any
"""


def changes(released, today):
    """What would break a caller of `released`. A parameter is "name kind [default]"."""

    def positional(parameters):
        return [parameter for parameter in parameters if "positional" in parameter.split()[1]]

    old, new = released.get("parameters", []), today.get("parameters", [])
    # A required parameter may gain a default.
    new = [bare if (bare := " ".join(each.split()[:2])) in old else each for each in new]
    if today["is"] != released["is"]:
        yield f"is {today['is']}"
    yield from (f"lost base {b}" for b in released.get("bases", ()) if b not in today["bases"])
    yield from (f"lost or changed {parameter}" for parameter in old if parameter not in new)
    if positional(new)[: len(positional(old))] != positional(old):
        yield "moved a positional parameter"
    for parameter in new if "parameters" in released else ():
        _, kind, *default = parameter.split()
        if parameter not in old and not default and not kind.startswith("var_"):
            yield f"requires {parameter}"


def test_every_released_name_keeps_its_bases_and_its_parameters():
    today = surface.api()
    assert [name for name in RELEASED["api"] if name not in today] == []
    changed = {name: list(changes(it, today[name])) for name, it in RELEASED["api"].items()}
    assert {name: found for name, found in changed.items() if found} == {}


def test_a_public_class_gains_a_member_only_on_purpose():
    added = {
        name.rpartition(".")[2] for name in surface.api().keys() - RELEASED["api"] if "." in name
    }
    assert sorted(added - {"__class_getitem__"}) == ADDED_MEMBERS.split()


@pytest.mark.parametrize(
    ("today", "breaks"),
    [
        (["a positional_or_keyword", "b positional_or_keyword 1", "c keyword_only 2"], False),
        (["a positional_or_keyword", "b positional_or_keyword 1", "c keyword_only"], True),
        (["a positional_or_keyword", "b positional_or_keyword 2"], True),
        (["a positional_or_keyword", "b keyword_only 1"], True),
        (
            ["a positional_or_keyword", "c positional_or_keyword 2", "b positional_or_keyword 1"],
            True,
        ),
    ],
)
def test_only_a_new_optional_parameter_that_moves_no_other_is_allowed(today, breaks):
    released = ["a positional_or_keyword", "b positional_or_keyword 1"]
    found = changes(*({"is": "function", "parameters": each} for each in (released, today)))
    assert any(found) == breaks


def test_steps_and_maps_take_the_released_options():
    each = {"retry": Retry(), "lease": 1, "executor": "threads", "queue": Queue("q")}
    workflow = Workflow.sequence("w", [lambda ctx: []], **each)
    options = each | {"after": "<lambda>", "timeout": 1, "undo": print}
    assert workflow.step(print, name="step", **options) is print
    assert workflow.map(print, name="map", over="step", **options) is print


def test_every_released_command_keeps_its_arguments_and_its_flags():
    today = surface.commands()
    for name in ("pause", "resume", "cancel", "retry"):  # filters may take the place of their RUN
        today[f"perdure {name}"]["arguments"][0]["required"] = True
    today["perdure serve"]["arguments"][0]["required"] = True  # a program that embeds it needs none
    assert {name: today.get(name) for name in RELEASED["commands"]} == RELEASED["commands"]
