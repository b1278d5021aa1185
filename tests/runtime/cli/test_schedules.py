import pytest

from tests.runtime.cli.flows import echo


def test_a_schedule_is_paused_triggered_and_resumed(cli, host, hand_over):
    host.schedule("leap", echo, "0 0 29 2 *")
    hand_over()
    assert cli("schedules", "pause", "leap").out == "paused leap\n"
    assert cli("schedules").line("leap") == "leap echo - 0 0 29 2 * UTC paused 0 -"
    run = cli("schedules", "trigger", "leap", "--json").data["id"]
    assert cli("show", run, "--json").data["workflow"] == "echo"
    assert cli("--json", "schedules", "resume", "leap").data == {"id": "leap", "paused": False}
    listed = cli("schedules", "--json").data
    assert (listed["paused"], listed["last_run"], listed["skipped"]) == (False, run, 0)


@pytest.mark.parametrize("verb", ["pause", "resume", "trigger"])
def test_an_unknown_schedule_is_not_found(cli, hand_over, verb):
    hand_over()
    assert cli("schedules", verb, "nope").is_error(3, "no schedule 'nope'")
    assert cli("schedules", verb).is_error(2, "ID")
