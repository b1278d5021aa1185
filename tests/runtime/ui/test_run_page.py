"""The page of one run."""

import random
import re
import threading

import pytest

from perdure import Continue, Retry, Workflow
from perdure.actors.run.log import RunLog
from tests.end_to_end.durable.support import reaches
from tests.runtime.ui.support import AWKWARD, ONCE, approvals, read, refuse, workflow
from tests.support import eventually


def show(web, run, **query):
    return read(web.get("run", params={"id": run.id, **query}))


def boxes(page):
    return page.texts(".box title")


def spans(row):
    return [title.partition(",")[0] for title in row.texts(".track title")]


def graph_of(parents):
    built = Workflow("graph")
    for name, after in parents.items():
        built.step(lambda ctx: None, name=name, after=after, executor="threads")
    return built


def test_it_shows_the_graph_the_values_and_what_the_run_waits_for(system, web):
    run = system.start(approvals(), {"total": 42})
    run.wait()
    page = show(web, run)
    assert boxes(page) == ["charge: completed", "approve: waiting"]
    assert page.texts(".callout p") == ["approve waits for the input approval."]
    assert page.texts(".values pre") == ["{'total': 42}"]
    assert show(web, run, step="charge").texts(".values pre") == ["'paid'"]
    run.send("approval", "yes")
    run.wait()
    assert show(web, run).texts(".values pre") == ["{'total': 42}", "'yes'"]


def test_each_way_of_standing_still_is_explained(open_system, mount):
    with open_system() as system:
        system.start(workflow("gone", ask=lambda ctx: ctx.wait("x")), id="blocked").wait()
    system = open_system()
    web, child = mount(system), approvals()
    system.register(child)
    system.run("blocked").send("x")
    paused, cancelled = system.start_many(child, [1, 2])
    paused.pause()
    cancelled.cancel("no stock")
    backoff = Workflow("backoff")
    backoff.step(refuse, retry=Retry(delay=3600, max_delay=3600), executor="threads")
    system.start(child, serial_key="k")
    reasons = {
        system.run("blocked"): "Blocked. .*'gone'",
        paused: "Paused",
        cancelled: "Cancelled. no stock",
        system.start(child, delay=7200): "delayed, and begins in 1 h 59 min",
        system.start(child, serial_key="k"): "same serial key",
        system.start(backoff): r"refuse makes attempt 2 in .*ConnectionError: the gateway is down",
        system.start(workflow("naps", nap=lambda ctx: ctx.sleep(600))): "nap sleeps, .* in 9 min",
        system.start(workflow("asks", ask=lambda ctx: ctx.call(child))): "ask waits for the run",
    }
    for run, reason in reasons.items():
        eventually(lambda: re.search(reason, show(web, run).texts(".callouts")[0]))  # noqa: B023


def test_the_timeline_has_each_attempt_and_each_keeps_its_own_traceback(system, web):
    def flaky(ctx):
        if ctx.attempt < 3:
            raise KeyError(f"attempt {ctx.attempt}")

    built = Workflow("flaky")
    built.step(flaky, retry=Retry(delay=0.01), executor="threads")
    run = system.start(built)
    run.wait()
    [row] = show(web, run).all("tbody tr")
    assert spans(row) == ["backing off", "backing off", "failed", "failed", "completed"]
    bars = row.all(".span")[2:]
    assert sorted(bars, key=lambda bar: float(bar["x"][:-1])) == bars
    for attempt, link in enumerate(row.all(".track a")[2:4], 1):
        [traceback] = read(web.get(link["href"])).texts("pre")
        assert "in flaky" in traceback and traceback.endswith(f"KeyError: 'attempt {attempt}'")


def test_a_failed_run_shows_its_traceback_and_its_clean_up(system, web):
    built = Workflow("saga")
    built.step(lambda ctx: 1, name="book", undo=lambda ctx: None, executor="threads")
    built.step(refuse, after="book", retry=ONCE, executor="threads")
    run = system.start(built)
    run.wait()
    page = show(web, run)
    assert "in refuse" in page.texts(".callout pre")[0]
    statuses = [row[:2] for row in page.rows()]
    assert statuses == [["book", "completed"], ["refuse", "failed"], ["undo:book", "completed"]]
    assert page.texts(".box .state") == ["undone", "failed"]
    assert show(web, run, step="undo:book").texts(".step h2") == ["undo:book"]


def test_a_cancelled_run_has_no_bar_that_goes_on_growing(system, web):
    run = system.start(approvals())
    run.wait()
    run.cancel()
    run.wait()
    assert show(web, run).texts(".track") == show(web, run).texts(".track")


def test_a_map_is_one_box_and_lists_its_troubled_items_first(system, web):
    def each(ctx, item):
        return {77: lambda: 1 / 0, 99: lambda: ctx.wait("fix")}.get(item, int)()

    built = workflow(items=lambda ctx: list(range(120)))
    built.map(each, over="items", on_error="collect", retry=ONCE, executor="threads")
    run = system.start(built)
    run.wait()
    page = show(web, run, step="each")
    assert page.texts(".box .state")[1] == "118 of 120 items"
    assert sorted(page.texts(".callout p")) == [
        "each has 1 item that failed with ZeroDivisionError. Item 77: division by zero",
        "each has 1 item waiting for the input fix.",
    ]
    assert [row[:2] for row in page.rows()[:3]] == [
        ["item 77", "failed"],
        ["item 99", "waiting"],
        ["item 0", "completed"],
    ]
    assert read(web.get(page.link("Last"))).rows()[-1][0] == "item 119"
    assert len(read(web.get(page.link("1 failed"))).rows()) == 1


def test_the_list_and_the_page_say_what_a_step_or_its_items_wait_for(system, web):
    child = approvals()
    hourly = {"executor": "threads", "retry": Retry(delay=3600, max_delay=3600, jitter=0)}
    waits = [
        (lambda ctx: ctx.wait("fix"), "needs fix", "waiting for the input fix"),
        (lambda ctx: ctx.sleep(7200), "wakes in 1 h", "waiting for a timer"),
        (lambda ctx: Continue(None, delay=7200), "wakes in 1 h", "waiting for a timer"),
        (lambda ctx: ctx.call(child), "waits for a child run", "or a child run"),
        (refuse, "retries in 5", "to retry after ConnectionError. Item 0: the gateway is down"),
    ]
    for number, (wait, in_the_list, of_items) in enumerate(waits):
        built = workflow(f"waits-{number}", items=lambda ctx: [1, 2])
        built.step(wait, name="one", **hourly)
        built.map(lambda ctx, item, wait=wait: wait(ctx), name="each", over="items", **hourly)
        run = reaches(system.start(built), "waiting")
        [row] = read(web.get("", params={"workflow": built.name})).rows()
        assert re.fullmatch(f"one {in_the_list}.*, and 1 more", row[-1])
        assert re.match(f"each has 2 items .*{of_items}", show(web, run).texts(".callout p")[-1])


def test_a_large_run_is_read_a_page_at_a_time_and_never_replayed_by_the_engine(
    system, web, monkeypatch
):
    built = workflow(items=lambda ctx: list(range(3000)))
    built.map(lambda ctx, item: 1 / item, name="each", over="items", retry=ONCE, executor="threads")
    run = system.start(built)
    run.wait()
    history = run.history()
    monkeypatch.setattr("perdure._ui.run_page.PATIENCE", 0)
    monkeypatch.delattr(RunLog, "replay")
    assert "This run is large" in show(web, run).text
    eventually(lambda: "This run is large" not in show(web, run).text)
    page = show(web, run, step="each")
    assert page.texts(".box .state")[1] == "2,999 of 3,000 items"
    assert "division by zero" in page.texts(".callout p")[0]
    assert page.rows()[0][:2] == ["item 0", "failed"]
    last = show(web, run, view="history", page=9999).rows()[-1]
    assert (last[0], last[2]) == (f"{len(history):,}", "Run closed")
    assert read(web.get("")).rows()[0][0] == run.id


def test_a_wide_graph_folds_all_but_its_most_urgent_steps(system, web):
    built = graph_of({"plan": []} | {f"s{i}": ["plan"] for i in range(500)})
    built.step(refuse, after="plan", retry=ONCE, executor="threads")
    run = system.start(built)
    run.wait()
    page = show(web, run)
    assert "refuse: failed" in boxes(page)
    assert boxes(page)[-1] == "497 steps: 497 completed"
    assert len(page.rows()) == 50
    assert "s321: completed" in boxes(show(web, run, step="s321"))


def test_a_long_chain_folds_around_where_it_stands(system, web):
    steps = {f"s{i}": lambda ctx: None for i in range(1500)} | {"s40": lambda ctx: ctx.wait("go")}
    run = system.start(workflow(**steps))
    run.wait()
    assert boxes(show(web, run)) == [
        "s0: completed",
        "38 steps: 38 completed",
        "s39: completed",
        "s40: waiting",
        "s41: pending",
        "1,457 steps: 1,457 pending",
        "s1499: pending",
    ]


def test_any_graph_is_drawn_with_every_step_and_no_overlap(system, web):
    for seed in range(12):
        chance = random.Random(seed)
        names = [f"s{i}" for i in range(chance.choice([1, 5, 12, 80]))]
        parents = [(n, chance.sample(names[:i], min(i, 2))) for i, n in enumerate(names)]
        chance.shuffle(parents)  # a step may be declared before its parents
        page = show(web, system.start(graph_of(dict(parents)), delay=3600))
        sizes = [int(box.split()[0]) if " steps" in box else 1 for box in boxes(page)]
        assert sum(sizes) == len(names)
        places = [re.findall(r"\d+", g["transform"]) for g in page.all(".box g")]
        at = {box: (int(x), int(y)) for box, (x, y) in zip(boxes(page), places, strict=True)}
        assert all(
            a == b or a[0] != b[0] or abs(a[1] - b[1]) > 56
            for a in at.values()
            for b in at.values()
        )
        drawn = {box.partition(":")[0]: x for box, (x, _) in at.items()}
        edges = [(parent, name) for name, after in parents for parent in after]
        assert all(drawn[a] < drawn[b] for a, b in edges if a in drawn and b in drawn)


def test_a_long_loop_is_folded_in_the_timeline_and_paged_in_the_history(system, web):
    run = system.start(workflow(loop=lambda ctx: Continue(None) if ctx.round < 199 else "end"))
    run.wait()
    [row] = show(web, run).all("tbody tr")
    assert row.texts("td")[2].startswith("200")
    assert spans(row) == ["earlier executions"] + ["completed"] * 59
    numbers, url = [], f"run?id={run.id}&view=history"
    while url:
        page = read(web.get(url))
        numbers, url = numbers + [int(row[0]) for row in page.rows()], page.link("Next")
    assert numbers == list(range(1, len(run.history()) + 1))


LOADS = []


class Receipt:
    def __init__(self):
        self.total = 42

    def __setstate__(self, state):
        LOADS.append(threading.current_thread())


def test_values_are_shown_without_running_their_code(system, web):
    run = system.start(approvals(), Receipt(), delay=3600)
    for url in (f"run?id={run.id}", f"run?id={run.id}&view=history", f"event?id={run.id}&n=1"):
        assert "Receipt(total=42)" in read(web.get(url)).text
    assert not LOADS


@pytest.mark.parametrize("text", AWKWARD)
def test_any_id_name_value_or_error_is_reachable_and_stays_text(system, web, text):
    def fail(ctx):
        raise RuntimeError(text)

    run = system.start(workflow(text, **{text: fail}), text, id=text, account=text)
    run.wait()
    system.schedule(text, text, "0 0 1 1 *", account=text)
    system.gates.take(f"{text}!", text, text)
    urls, seen = ["./", "./accounts", "./schedules"], set()
    while urls:
        seen.add(url := urls.pop())
        page = read(web.get(url))
        assert not page.all("img")
        assert " ".join(text.split()) in page.text or "event" in url or page.all(".empty")
        links = {a["href"] for a in page.all("a") if "href" in a.attributes}
        urls += [link for link in links - seen - set(urls) if "status=" not in link]
    assert any("step=" in url and "view=history" in url for url in seen)


def test_characters_that_hide_or_reorder_text_are_spelled_out(system, web):
    run = system.start(approvals(), id="pay\u202etxt\x1b[2J")
    assert show(web, run).texts("h1") == [r"pay\u202etxt\x1b[2J"]
