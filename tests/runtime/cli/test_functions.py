"""The command line on workflow functions, whose activities it shows under their labels."""

import signal

import pytest

from perdure import Retry, activity, workflow
from tests.support import DEADLINE, ROOT, eventually


@activity(retry=Retry(delay=3600), undo=lambda receipt, card: "refunded")
def charge(card):
    if card == "expired":
        raise ConnectionError("the bank is busy")
    return f"paid by {card}"


@workflow(executor="threads")
def order(*cards):
    return [charge(card) for card in cards]


both = [order, charge]


def start_and_back_off(system):
    run = system.start(order.bind("visa", "expired"), id="order-1")
    eventually(lambda: run.status == "waiting")
    return run


def test_ls_and_show_say_which_call_holds_a_run_up(system, cli):
    start_and_back_off(system)
    why = cli("ls", "--json").data["why"]
    assert "charge#2: attempt 2 is due at" in why and "ConnectionError: the bank is busy" in why
    shown = cli("show", "order-1")
    assert shown.line("charge ").startswith("charge completed 1 ")
    assert shown.line("charge ").endswith("'paid by visa'")
    assert "charge#2 last raised:" in shown.out
    steps = cli("show", "order-1", "--json").data["steps"]
    assert {name: step["status"] for name, step in steps.items()} == {
        "order": "waiting",
        "charge": "completed",
        "charge#2": "retrying",
    }


def test_the_history_has_each_call_and_show_has_its_undo(system, cli):
    run = start_and_back_off(system)
    history = cli("show", "order-1", "--history", "--json").data["history"]
    assert [(e["step"], e["kind"]) for e in history if e["step"] not in (None, "order")] == [
        ("charge", "step_started"),
        ("charge", "step_completed"),
        ("charge#2", "step_started"),
        ("charge#2", "step_retrying"),
    ]
    run.cancel()
    run.wait(DEADLINE)
    assert cli("show", "order-1").line("undo:charge#2").endswith("'refunded'")


@pytest.mark.parametrize("attribute", ["order", "both"])
def test_serve_hosts_functions_and_start_gives_them_arguments(launch, cli, attribute):
    server = launch("serve", f"{__name__}:{attribute}", cwd=ROOT)
    assert server.stdout.readline().startswith("serving")
    assert cli("start", "order", "--args", '["visa", "amex"]', "--id", "order-1").code == 0
    assert cli("watch", "order-1", "--timeout", DEADLINE).code == 0
    result = cli("show", "order-1", "--json").data["result"]
    assert result["data"] == ["paid by visa", "paid by amex"]
    server.send_signal(signal.SIGTERM)
    assert server.wait(DEADLINE) == 0
