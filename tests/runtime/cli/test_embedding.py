"""`perdure.cli.main`, as another program calls it."""

import json

from perdure import ActorSystem, activity
from perdure.cli import main
from tests.stores import exists


@activity
def job():
    pass


@activity
def other():
    pass


def test_its_store_comes_before_the_variable_and_after_the_option(
    system, directory, tmp_path, monkeypatch, capsys
):
    system.start(job, delay=60)
    monkeypatch.setenv("PERDURE_DIR", str(tmp_path / "elsewhere"))
    assert main(["count", "--json"], store=str(directory)) == 0
    assert json.loads(capsys.readouterr().out) == {"count": 1}
    assert main(["count", "--dir", str(tmp_path / "missing")], store=str(directory)) == 3


def test_its_opener_adds_to_a_target_or_stands_for_one(system, directory, capsys):
    system.start_many([job.bind(), other.bind()])[0].result()
    system.start(job, delay=60), system.start(other, delay=60)
    given = {"store": str(directory), "open_system": lambda at, wfs: ActorSystem(at, [job, *wfs])}
    assert main(["check"], **given) == 1
    assert "other" in capsys.readouterr().out
    assert main(["check", f"{__name__}:other"], **given) == 0


def test_with_no_opener_a_target_is_needed_and_the_error_has_its_name(directory, capsys):
    assert main(["serve"], name="shop flows", store=str(directory)) == 2
    error = capsys.readouterr().err
    assert "Missing argument 'MODULE:ATTRIBUTE'. (see `shop flows serve --help`)" in error
    assert not exists(directory)
