"""Locking and erasing accounts."""

import pytest

from tests.runtime.cli.flows import echo, orders


@pytest.fixture
def accounts(host):
    for account in ("acme", "other"):
        host.start(echo, id=account, account=account).wait()


def listed(cli):
    return [row["id"] for row in cli("ls", "--json").rows]


def test_purge_erases_one_account_and_records_why(cli, accounts, hand_over, monkeypatch):
    monkeypatch.setenv("USER", "ops")
    hand_over()
    order = "--reason", "asked", "--details", '{"ticket": 7}', "--compact"
    report = cli("purge", "acme", "--yes", "--json", *order).data
    assert (report["state"], report["runs_erased"]) == ("done", 1)
    assert [report[k] for k in ("reason", "principal", "details")] == [
        "asked",
        "ops",
        {"ticket": 7},
    ]
    assert listed(cli) == ["other"]


def test_a_purge_that_finds_no_runs_says_to_check_the_name(cli, accounts):
    mistyped = cli("purge", "acmee", "--yes")
    assert mistyped.code == 0 and "'acmee' had no runs" in mistyped.err
    assert cli("purge", "acme", "--yes").err.count("had no runs") == 0


def test_purge_asks_first(cli, accounts, on_terminal):
    assert cli("purge", "acme").is_error(2, "--yes")
    code, shown = on_terminal("purge", "acme", typed=b"\n")
    assert code == 4 and "Erase all data of account 'acme'" in shown
    assert listed(cli) == ["other", "acme"]
    code, shown = on_terminal("purge", "acme", typed=b"y\n")
    assert code == 0 and "1 run erased" in shown
    assert listed(cli) == ["other"]


def test_a_purge_that_is_bad_or_fails_erases_nothing(cli, host):
    host.start(orders, id="open", account="acme").wait()
    assert cli("purge", "", "--yes").is_error(2, "must not be empty")
    assert cli("purge", "acme", "--yes", "--details", "NaN").is_error(2, "details")
    assert cli("purge", "acme", "--yes", "--timeout", -1).is_error(2, "--timeout")
    failed = cli("purge", "acme", "--yes", "--expect-empty")
    assert failed.code == 1 and "failed" in failed.err
    assert listed(cli) == ["open"]


def test_a_purge_that_needs_the_hosts_runner_says_so_and_stays_queued(cli, open_system):
    open_system(purge_runner=print).close()
    waited = cli("purge", "acme", "--yes", "--timeout", 0)
    assert waited.code == 7 and "no host is running" in waited.err
    holder = cli("gates", "ls", "--json").data["holder"]
    assert cli("gates", "release", "acme", "--holder", holder).is_error(4, "is a purge")


def test_a_gate_hides_an_accounts_runs_until_each_holder_lets_go(cli, accounts, hand_over):
    hand_over()
    assert cli("gates", "take", "acme", "--note", "unpaid").out == "acme is locked by operator\n"
    cli("gates", "take", "acme", "--holder", "legal")
    assert cli("gates", "ls").line("acme     operator") == "acme operator unpaid"
    assert listed(cli) == ["other"] and "1 locked account" in cli("ls").err
    assert cli("show", "acme").is_error(4, "acme")
    assert cli("gates", "release", "acme").out == "acme is locked by legal\n"
    assert cli("gates", "release", "acme").is_error(3, "no hold")
    assert cli("gates", "release", "acme", "--holder", "legal", "--json").data["holders"] == {}
    assert listed(cli) == ["other", "acme"]
