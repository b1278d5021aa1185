"""The page of a workflow function's run, which shows its activities under their labels."""

from tests.runtime.cli.test_functions import start_and_back_off
from tests.runtime.ui.test_run_page import boxes, show


def test_each_call_has_a_box_a_row_and_a_result(system, web):
    run = start_and_back_off(system)
    page = show(web, run)
    assert boxes(page) == ["order: waiting", "charge: completed", "charge#2: retrying"]
    assert [row[0] for row in page.rows()] == ["order", "charge", "charge#2"]
    assert page.texts(".callout p")[-1].startswith("charge#2 makes attempt 2 in")
    assert show(web, run, step="charge").texts(".values pre") == ["'paid by visa'"]
    assert [row[:2] for row in show(web, run, step="charge#2").rows()] == [["charge#2", "retrying"]]
