"""A new user's slips are named where they are made."""

import pytest

from perdure import ActorSystem, Cancel, Continue, Fail, Skip, Succeed, connect
from tests.end_to_end.core.tools import echo, failure, single


@pytest.mark.parametrize("opener", [ActorSystem, connect])
def test_an_empty_path_is_not_taken_for_the_current_directory(opener, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="must not be empty"):
        opener("")
    assert list(tmp_path.iterdir()) == []


def test_a_tilde_stands_for_the_home_directory(open_system, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    open_system(path="~/state")
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


@pytest.mark.parametrize(
    ("hook", "parameters"),
    [
        ("worker_init", ""),
        ("around_step", "ctx"),
        ("purge_runner", "order"),
        ("gate_release", "account, job_id"),
    ],
)
def test_a_hook_with_the_wrong_parameters_is_refused(directory, hook, parameters):
    with pytest.raises(TypeError, match=rf"{hook} must take \({parameters}\)"):
        ActorSystem(directory, **{hook: lambda one, two, three: None})
    assert not directory.exists()


def test_a_wrong_argument_is_reported_under_the_public_name(system):
    with pytest.raises(TypeError, match=r"^start\(\) got an unexpected keyword"):
        system.start(single(echo), total=4)


@pytest.mark.parametrize("ending", [Continue, Succeed, Skip, Fail, Cancel])
def test_an_ending_without_its_parentheses_fails_the_step(system, ending):
    error = failure(system.start(single(lambda ctx: ending))).error
    assert error.type == "StepMisuse"
    assert f"return {ending.__name__}(...)" in error.message
