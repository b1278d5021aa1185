"""Retention by outcome, and that a run's tags, family and joins go wherever the run goes."""

from datetime import timedelta

import pytest

from perdure import RunStatus
from perdure._cli.main import main
from perdure.testing import SimulatedSystem
from tests.end_to_end.core.tools import HOUR, settled
from tests.end_to_end.finding.tools import WORKFLOWS, added_records, found
from tests.end_to_end.purge.tools import done
from tests.stores import exists, files_holding
from tests.support import eventually


def one_of_each(system):
    for outcome, workflow in (("completed", "echoes"), ("failed", "fails"), ("cancelled", "asks")):
        settled(run := system.start(workflow, id=outcome, tags={"a": "b"}))
        run.cancel()
        settled(run)


def test_each_outcome_has_its_own_period_and_one_that_is_not_named_stays():
    retention = {"completed": HOUR, RunStatus.FAILED: timedelta(hours=3)}
    with SimulatedSystem(WORKFLOWS, retention=retention) as system:
        one_of_each(system)
        system.start("asks", id="open", tags={"a": "b"})
        for hours, left in ((0.9, 4), (0.2, 3), (1.8, 3), (0.2, 2), (10_000, 2)):
            system.advance(hours * HOUR)
            ids = found(system, tags={"a": "b"})
            assert ids == ["open", "cancelled", "failed", "completed"][:left]


@pytest.mark.parametrize("retention", [{}, {"completed": None}])
def test_no_period_keeps_every_run(retention):
    with SimulatedSystem(WORKFLOWS, retention=retention) as system:
        one_of_each(system)
        system.advance(10_000 * HOUR)
        assert system.count() == 3


@pytest.mark.parametrize(
    ("retention", "error", "message"),
    [
        ({"complete": 1}, ValueError, "one of completed, failed, cancelled"),
        ({"running": 1}, ValueError, "one of completed, failed, cancelled"),
        ({"failed": -1}, ValueError, r"retention\['failed'\]"),
        ({"failed": "1d"}, TypeError, r"retention\['failed'\]"),
    ],
)
def test_a_bad_retention_opens_nothing(open_system, directory, retention, error, message):
    with pytest.raises(error, match=message):
        open_system(retention=retention)
    assert not exists(directory)


@pytest.mark.parametrize(
    ("later", "left"),
    [(None, ["cancelled", "failed"]), (HOUR, []), ({"cancelled": HOUR}, ["failed"])],
)
def test_runs_that_were_kept_follow_the_next_systems_retention(open_system, clock, later, left):
    system = open_system(*WORKFLOWS, retention={"completed": HOUR, "failed": 3 * HOUR})
    one_of_each(system)
    clock.advance(2 * HOUR)
    eventually(lambda: system.count() == 2)
    system.close()
    clock.advance(2 * HOUR)
    system = open_system(retention=later)
    eventually(lambda: system.count() == len(left))
    assert found(system) == left


def test_a_kept_run_that_is_retried_still_expires():
    with SimulatedSystem(WORKFLOWS, retention={"completed": 0, "failed": HOUR}) as system:
        (run := system.start("fails")).wait()
        system.advance(HOUR / 2)
        run.retry(id="retry").wait()
        system.advance(HOUR / 2 + 1)
        assert found(system) == found(system, retry_of=run) == ["retry"]
        assert system.run("retry").info().retry_of == run.id


def fill(system):
    """Closed runs with a record in every table that format 2 adds."""
    options = {"account": "acme", "tags": {"patient": "Zebedee"}}
    settled(system.start("delegates", id="Quillfeather", **options))
    settled(failed := system.start("fails", id="Ottoline", **options))
    settled(failed.retry())
    asks = system.start("asks", serial_key="k", **options)
    for number in range(3):
        assert system.start("asks", id=f"join {number}", serial_key="k", busy="join", **options)
    asks.cancel()
    for run in system.runs():
        settled(run)


@pytest.mark.parametrize("way", ["purge", "delete", "retention"])
def test_nothing_is_left_of_runs_that_are_erased(open_system, directory, clock, way):
    fill(system := open_system(*WORKFLOWS, retention={"failed": HOUR}))
    clock.advance(2 * HOUR)
    eventually(lambda: system.count(status="failed") == 0)
    system.close()
    assert added_records(directory) == {"by_attribute": 6, "kept": 4, "joins": 3, "joins_by_run": 3}
    assert main(["verify", "--dir", str(directory)]) == 0

    system = open_system(retention=HOUR if way == "retention" else None)
    if way == "purge":
        done(system.purge("acme"))
    for run in list(system.runs()) if way == "delete" else ():
        run.delete()
    eventually(lambda: system.count() == 0)
    system.compact()
    system.close()
    assert added_records(directory) == {}
    for text in ("Zebedee", "Quillfeather", "Ottoline"):
        assert files_holding(directory, text) == []


@pytest.mark.parametrize("way", ["backup", "compact"])
def test_a_copy_has_the_indexes_and_the_joins(open_system, tmp_path, way):
    fill(system := open_system(*WORKFLOWS))
    filters = {"tags": {"patient": "Zebedee"}}, {"parent": "Quillfeather"}, {"retry_of": "Ottoline"}
    expected = [found(system, **each) for each in filters]
    if way == "backup":
        system.backup(tmp_path / "copy")
        system = open_system(*WORKFLOWS, path=tmp_path / "copy")
    else:
        system.compact()
    assert [found(system, **each) for each in filters] == expected
    assert list(map(len, expected)) == [4, 2, 1]
    again = system.start("asks", id="join 1", serial_key="k", busy="join", account="acme")
    assert again.status == "cancelled"
