"""Carrying a run's completed steps into a new run."""

import json
import time

import pytest

from perdure import InvalidCheckpoint, Skip
from tests.end_to_end.core.tools import Quick, ask, echo, result, settled, single, statuses


@pytest.fixture
def wf(signals):
    wf = Quick()
    wf.step(lambda ctx: signals.set("ran", "first") or {"é", ctx.input}, name="first")
    wf.step(lambda ctx: signals.set("ran", "skipped") or Skip(), name="skipped", after=["first"])
    wf.step(lambda ctx: (ctx.input, ctx.result("first"), ask(ctx)), name="last", after=["skipped"])
    return wf


@pytest.fixture
def checkpoint(open_system, tmp_path, wf):
    with open_system(path=tmp_path / "elsewhere") as source:
        run = source.start(wf, "input")
        settled(run)
        return run.checkpoint()


def finish(run):
    run.send("answer", "yes")
    return result(run)


def test_a_checkpoint_is_json_of_the_workflow_its_input_and_its_done_steps(checkpoint):
    document = json.loads(checkpoint)
    assert (document["workflow"], list(document["steps"])) == ("flow", ["first", "skipped"])
    assert "input" in document


def test_a_start_from_a_checkpoint_skips_its_steps_in_any_store(system, wf, checkpoint, signals):
    run = system.start(wf, checkpoint=checkpoint)
    assert finish(run) == ("input", {"é", "input"}, "yes")
    assert statuses(run) == {"first": "completed", "skipped": "skipped", "last": "completed"}
    assert signals.values("ran") == ["first", "skipped"]


def test_a_checkpoint_of_a_finished_run_completes_with_no_step_run(system, wf, checkpoint):
    first = system.start(wf, checkpoint=checkpoint)
    expected = finish(first)
    assert result(system.start(wf, checkpoint=first.checkpoint())) == expected


def test_a_start_from_a_checkpoint_is_safe_to_repeat(system, wf, checkpoint):
    assert len({system.start(wf, id="r", checkpoint=checkpoint) for _ in range(2)}) == 1


def test_a_checkpoint_fits_a_workflow_that_has_lost_and_gained_steps(system, checkpoint):
    wf = Quick()
    wf.step(lambda ctx: time.sleep(0.05) or ctx.input, name="new")
    wf.step(echo, name="first", after=["new"])
    wf.step(lambda ctx: (ctx.result("new"), ctx.result("first")), name="last", after=["first"])
    assert result(system.start(wf, checkpoint=checkpoint)) == ("input", {"é", "input"})


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\N{BYTE ORDER MARK}" + text + "\r\n",
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n"),
    ],
)
def test_a_checkpoint_survives_being_saved_by_an_editor(system, wf, checkpoint, saved):
    assert finish(system.start(wf, checkpoint=saved(checkpoint)))[0] == "input"


def edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "",
        lambda text: text[:-9],
        lambda text: "[]",
        lambda text: "{}",
        edited(version=2),
        edited(steps=["first"]),
        edited(steps={"first": 7}),
        edited(steps={"first": "text"}),  # which happens to be base64
        edited(input=""),
        lambda text: edited(input=json.loads(text)["input"][:-8])(text),
    ],
)
def test_text_that_is_no_checkpoint_is_refused(system, wf, checkpoint, spoil):
    with pytest.raises(InvalidCheckpoint):
        system.start(wf, checkpoint=spoil(checkpoint))
    assert list(system.runs()) == []


def test_another_workflows_checkpoint_is_refused(system, checkpoint):
    with pytest.raises(InvalidCheckpoint, match=r"'flow'.*'other'"):
        system.start(single(echo, "other"), checkpoint=checkpoint)
