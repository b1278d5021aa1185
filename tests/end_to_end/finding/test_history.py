"""A history in pages, and input that no wait has taken."""

import pickle

import pytest

import perdure
from perdure import RunInfo, activity, current, workflow
from tests.compatibility import released_store
from tests.end_to_end.core.tools import result, settled


def plain(events):
    return [(event.number, event.kind, event.step, event.at, event.details) for event in events]


def test_pages_add_up_to_the_history_and_keep_their_numbers_as_it_grows(simulated):
    double = activity(name="double")(lambda number: 2 * number)

    @workflow
    def order():
        return [double(1), current().wait("go"), double(2)]

    (run := simulated.start(order)).wait()
    pages = run.history()
    run.send("go")
    run.wait()
    while page := run.history(after=pages[-1].number, limit=2):
        assert len(page) <= 2
        pages += page
    assert plain(pages) == plain(run.history())
    assert [event.number for event in pages] == list(range(1, len(pages) + 1))
    assert "double#2" in {event.step for event in pages}
    assert run.history(limit=0) == run.history(after=2**62, limit=2**62) == []


def test_a_page_has_its_values(client):
    settled(run := client.start("echoes", "x" * 5000))
    [done] = [event for event in run.history() if event.kind == "step_completed"]
    [again] = run.history(after=done.number - 1, limit=1)
    assert (again.number, again.value.load()) == (done.number, "x" * 5000)


@pytest.mark.parametrize("page", [{"after": -1}, {"after": None}, {"limit": -1}, {"limit": 1.5}])
def test_a_bad_page_is_refused(simulated, page):
    run = simulated.start(workflow(name="nothing")(lambda: None))
    with pytest.raises((TypeError, ValueError), match=next(iter(page))):
        run.history(**page)


def test_unread_input_is_counted_by_name_and_logged_once_when_the_run_closes(simulated, caplog):
    @workflow
    def order():
        return current().wait("paid"), current().wait("address")

    run = simulated.start(order, id="order-17")
    for name in ("address", "address", "adress"):
        run.send(name)
    assert run.wait().unread == {"address": 2, "adress": 1}
    assert caplog.records == []
    run.send("paid")
    assert run.wait().unread == {"address": 1, "adress": 1}
    run.retry().cancel()
    run.pause()
    [record] = [record for record in caplog.records if record.run_id == "order-17"]
    assert record.levelname == "WARNING"
    assert record.getMessage().endswith("unread input: 1 under 'address', 1 under 'adress'")


def test_a_run_that_took_all_of_its_input_is_not_logged(client, caplog):
    (run := client.start("asks")).send("answer", 1)
    assert (result(run), settled(run).unread, caplog.records) == (1, {}, [])


def test_the_log_names_only_the_first_few_unread_inputs(simulated, caplog):
    run = simulated.start(workflow(name="waits")(lambda: current().wait("never")))
    for number in range(30):
        run.send(f"input {number}")
    run.cancel()
    assert len(run.wait().unread) == 30
    assert caplog.messages[-1].endswith("1 under 'input 9', more under 20 other names")


@pytest.mark.parametrize("loader", ["perdure", "pickle"])
def test_values_that_the_first_release_pickled_get_the_defaults(directory, loader):
    with perdure.connect(released_store.unpack(directory)) as client:
        values = client.run("threads").result("produce")
        if loader == "pickle":
            values = pickle.loads(client.kv.get("pickle/5"))
    by_class = {type(value): value for value in values["instances"]}
    info = by_class[RunInfo]
    assert (info.tags, info.parent, info.retry_of, info.unread) == ({}, None, None, {})
    assert by_class[perdure.Event].number == 0
