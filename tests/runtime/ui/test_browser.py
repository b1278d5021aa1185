"""The dashboard as an operator uses it, in Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.responses import RedirectResponse

import perdure
from perdure import Retry, Workflow, activity
from tests import conftest
from tests.runtime.ui.support import AWKWARD, DIES_IN_A_MAP, ONCE, approvals, refuse, workflow
from tests.runtime.ui.test_access import SERVE
from tests.support import DEADLINE, eventually

HASTE = "const later = setTimeout; window.setTimeout = (call, delay) => later(call, delay / 10)"


@pytest.fixture(scope="module", autouse=True)
def nothing_leaks():
    """Checked once, at the end: the shared browser starts and ends processes as it pleases."""
    yield from conftest.nothing_leaks.__wrapped__()


@pytest.fixture(scope="module")
def browser(nothing_leaks):
    chromium = shutil.which("chromium")
    if chromium is None:
        reason = "the browser tests need 'chromium' on PATH; .ci/install-chromium installs it"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    expect.set_options(timeout=1000 * DEADLINE)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"]) as browser,
        browser.new_context(reduced_motion="reduce") as context,
    ):
        yield context


@pytest.fixture
def page(browser):
    """A script's error or a breach of the security policy fails the test."""
    with browser.new_page() as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        yield page
    assert not faults


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def test_an_operator_finds_a_run_steers_it_and_retries_it(system, web, page):
    run = system.start(approvals(), id="".join(AWKWARD[:2] + AWKWARD[4:]))
    run.wait()
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(str(web.base_url).rstrip("/"))
    page.get_by_role("link", name="Waiting 1").click()
    page.locator("tbody a.id").click()
    status, dialog = page.locator(".heading .badge"), page.get_by_role("dialog")

    press(page, "Pause")
    expect(status).to_have_text("paused")
    press(page, "Resume")
    expect(status).to_have_text("waiting")

    press(page, "Send approval")
    page.keyboard.type("yes")
    press(dialog, "Send")
    expect(dialog.get_by_role("alert")).to_contain_text("not JSON")
    dialog.get_by_label("Value").fill('{"id": 12345678901234567891, "share": 1.0}')
    press(dialog, "Send")
    expect(status).to_have_text("completed")
    assert repr(run.result()) == "{'id': 12345678901234567891, 'share': 1.0}"

    page.get_by_role("link", name="approve: completed").click()
    press(page, "Retry from here")
    dialog.get_by_label("Id of the new run").fill("again/1")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("again/1")
    press(page, "Cancel")
    dialog.get_by_label("Reason").fill("a mistake")
    press(dialog, "Cancel the run")
    expect(page.locator(".callout.cancelled")).to_contain_text("a mistake")
    assert all(url.startswith(str(web.base_url).rstrip("/")) for url in requested)


def test_live_updates_leave_alone_what_is_typed_opened_and_focused(system, web, page):
    built = workflow(refuse=refuse)
    built.step(lambda ctx: ctx.wait("first"), name="first", executor="threads")
    built.step(lambda ctx: ctx.wait("second"), name="second", after="first", executor="threads")
    page.add_init_script(HASTE)
    page.goto(str(web.base_url))
    page.get_by_label("Workflow").fill("half-ty")
    run = system.start(built, id="r")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.keyboard.type("ped")
    expect(page.get_by_label("Workflow")).to_have_value("half-typed")

    run.wait()
    page.locator("h1").click()
    page.keyboard.type("/r\n")
    page.get_by_text("Traceback", exact=True).click()
    press(page, "Send input")
    page.keyboard.type("sec")
    run.send("first")
    expect(page.locator(".callout.waiting")).to_contain_text("second")
    page.keyboard.type("ond")
    expect(page.get_by_role("dialog").get_by_label("Name")).to_have_value("second")
    page.keyboard.press("Escape")
    expect(page.locator(".callout pre")).to_be_visible()
    expect(page.get_by_role("button", name="Send input")).to_be_focused()

    web.stop_server()
    expect(page.locator("#live")).to_have_text("Offline")
    expect(page.locator("h1")).to_have_text("r")


def test_an_operator_locks_releases_and_purges_an_account(system, web, page):
    system.start(approvals(), id="r", account="acme").wait()
    page.goto(f"{web.base_url}accounts")
    dialog = page.get_by_role("dialog")
    press(page, "Lock an account")
    page.keyboard.type("acme\n")
    press(page, "Release")
    assert list(system.gates.holders("acme")) == ["dashboard"]
    press(dialog, "Release")
    expect(page.get_by_text("No account is locked")).to_be_visible()

    press(page, "Purge an account")
    page.keyboard.type("acme")
    dialog.get_by_label("Type its name again").fill("acm")
    page.keyboard.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("differ")
    page.keyboard.type("e\n")
    expect(page.locator("#toast")).to_contain_text("queued")
    assert system.purges.status("acme").result().runs_erased == 1


HOST = """
    import sys, time
    from perdure import ActorSystem, Workflow

    built = Workflow("slow")
    built.step(lambda ctx: time.sleep(600), name="work", executor="threads")
    system = ActorSystem(sys.argv[1], [built])
    run = system.start(built, id="r")
    while run.info().steps["work"].status != "running":
        system.flush()
    print("running", flush=True)
    time.sleep(600)
"""


@activity(retry=Retry(attempts=2, delay=3600, exhausted="block"))
def charge(card):
    if card == "expired":
        raise ConnectionError("the bank is busy")
    return f"paid by {card}"


@perdure.workflow(executor="threads")
def checkout(*cards):
    return [charge(card) for card in cards]


def visit(page, web, path=""):
    page.add_init_script(HASTE.replace("delay / 10", "delay > 4000 ? delay : delay / 5"))
    page.goto(f"{web.base_url}{path}")
    return page.get_by_role("dialog"), page.locator("#toast")


def cells(page, column):
    return page.locator(f'td[data-label="{column}"]')


def test_a_dead_host_is_shown_as_such_and_so_is_its_return(hosts, directory, mount, page):
    host = hosts.start(HOST, directory)
    host.stdout.readline()
    with perdure.connect(directory) as client:
        web = mount(client)
        visit(page, web, "run?id=r")
        expect(cells(page, "Status")).to_have_text("running")
        host.kill()
        expect(page.locator("#live")).to_have_text("No host")
        expect(page.locator(".box .state")).to_have_text("interrupted")
        expect(page.locator(".heading .badge")).to_have_text("needs a host")
        expect(page.locator("main .running")).to_have_count(0)
        assert "perdure_hosted 0\n" in web.get("metrics").text
        hosts.start(HOST, directory)
        expect(page.locator("#live")).to_have_text("Live")
        expect(cells(page, "Status")).to_have_text("running")
        assert "perdure_hosted 1\n" in web.get("metrics").text


def test_the_system_page_counts_what_executes_and_every_loss(open_system, mount, page, signals):
    system, dies, batched = open_system(workers=1), Workflow("dies"), Workflow("batched")
    dies.step(lambda ctx: os._exit(1), name="work", retry=Retry(crashes=1))
    system.start(dies).wait()
    batched.step(lambda ctx: list(range(600)), name="items")
    batched.map(lambda ctx, item: item == 400 and signals.wait("end"), name="each", over="items")
    system.start(batched)
    visit(page, mount(system), "system")
    expect(page.locator(".tiles").first.locator("dd")).to_have_text(
        ["1", "199", "401", "0", "1", "1"]
    )
    signals.set("end")


def test_a_maps_items_show_what_became_of_them(system, web, page):
    mended = []

    def each(ctx, item):
        return 1 / (len(mended) + item - 12)

    built = workflow(items=lambda ctx: [10, 11, 12])
    built.map(each, over="items", on_error="collect", retry=ONCE, executor="threads")
    system.start(built, id="first").wait()
    visit(page, web)
    expect(cells(page, "Why")).to_have_text("1 item of each failed")
    page.get_by_role("link", name="first").click()
    expect(page.locator(".box.blocked .state")).to_have_text("1 of 3 failed")
    page.get_by_role("link", name="each: completed").click()
    page.get_by_role("link", name="1 failed").click()
    expect(cells(page, "Details")).to_have_text([re.compile(r"Input 12\s+ZeroDivisionError")])
    page.get_by_role("link", name="item 2").click()
    expect(page.locator(".step pre")).to_contain_text("in each")

    mended.append(True)
    system.run("first").retry(id="second").wait()
    page.goto(f"{web.base_url}run?id=second&step=each")
    expect(cells(page, "Status")).to_have_text(["completed"] * 3)
    expect(page.locator("td", has_text="Kept from an earlier run")).to_have_count(2)


def test_a_failed_undo_is_shown_as_failed_and_can_be_settled(system, web, page):
    built = workflow(items=lambda ctx: [1])
    options = {"retry": ONCE, "executor": "threads"}
    built.map(lambda ctx, item: 1, name="book", over="items", undo=lambda *_: 1 / 0, **options)
    built.step(refuse, after="book", **options)
    system.start(built, id="r").wait()
    dialog, _ = visit(page, web, "run?id=r")
    expect(page.locator(".box .state").nth(1)).to_have_text("undo failed")
    press(page, "Complete item 0 by hand")
    page.keyboard.type("null")
    press(dialog, "Complete")
    expect(page.locator(".box .state").nth(1)).to_have_text("undone")


def colour(locator, attribute="color"):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", attribute)


def test_a_map_whose_host_died_counts_and_draws_its_interrupted_items(
    hosts, directory, mount, page
):
    hosts.run(DIES_IN_A_MAP, directory)
    with perdure.connect(directory) as client:
        page.goto(f"{mount(client).base_url}run?id=r")
        tally = "1 completed, 2 interrupted, 1 pending"
        expect(page.locator("tbody tr", has_text="each")).to_contain_text(tally)
        expect(page.locator(".graph .shares .interrupted")).to_have_attribute("width", "2")
        expect(page.locator(".span.running, .shares .running")).to_have_count(0)
        page.get_by_role("link", name="each: interrupted").click()
        expect(page.locator(".step .facts")).to_contain_text(tally)


def test_only_work_that_stands_is_green(system, web, page):
    built, options = Workflow("trip"), {"retry": ONCE, "executor": "threads"}
    built.step(lambda ctx: [0, 1], name="items", **options)
    built.step(lambda ctx: 1, name="pay", undo=lambda *_: 1 / 0, **options)
    undo = lambda ctx, item: 1 / item  # noqa: E731
    built.map(lambda ctx, item: item, name="book", over="items", undo=undo, **options)
    built.step(refuse, name="last", after=["pay", "book"], **options)
    system.start(built, id="r").wait()
    page.goto(f"{web.base_url}run?id=r")

    def look(name):
        row = page.locator(f'tbody tr[data-key="{name}"]')
        return row.locator(".badge").inner_text(), colour(row.locator(".span").last, "fill")

    green = look("items/")[1]
    shown = {name: look(name) for name in ("pay/", "book/")}
    page.get_by_role("link", name="book: completed, and then partly undone").click()
    expect(page.locator(".step .badge")).to_have_text("partly undone")
    shown |= {name: look(name) for name in ("book/0", "book/1")}
    words, fills = zip(*shown.values(), strict=True)
    assert words == ("undo failed", "partly undone", "undo failed", "completed")
    assert green not in fills
    expect(page.locator('tr[data-key="book/1"]')).to_contain_text("Undone by undo:book")
    page.locator('tr[data-key="book/0"]').get_by_role("link", name="undo:book").click()
    expect(page.locator(".step .error")).to_contain_text("ZeroDivisionError")


def test_a_large_map_with_failed_items_is_not_green_in_a_list(system, web, page, monkeypatch):
    monkeypatch.setattr("perdure._ui.run_copy.SHORT_BYTES", 1)  # so that no log is read for it
    built = workflow("collects", items=lambda ctx: [0, 1, 0])
    options = {"on_error": "collect", "retry": ONCE, "executor": "threads"}
    built.map(lambda ctx, item: 1 / item, name="each", over="items", **options)
    system.register(built)
    system.start(workflow("calls", call=lambda ctx: len(ctx.call("collects"))), id="r").wait()
    page.goto(f"{web.base_url}?workflow=collects")
    expect(page.locator("tbody tr")).to_contain_text("2 items of each failed")
    expect(page.locator("tbody .badge.blocked")).to_have_text("completed")
    page.goto(f"{web.base_url}run?id=r")
    expect(page.locator(".related .badge.blocked")).to_have_text("completed")


def test_a_function_shows_its_activities_and_is_repaired(system, web, page):
    run = system.start(checkout.bind("visa", "expired", "amex"), id="r")
    dialog, _ = visit(page, web, "run?id=r")
    callouts = page.locator(".callouts")
    expect(callouts).to_contain_text("checkout waits for its activity charge#2")
    press(page, "Try now")
    expect(callouts).to_contain_text("charge#2 waits for a person, after ConnectionError")
    expect(callouts).not_to_contain_text("sleeps")
    expect(cells(page, "Ran").nth(2)).to_contain_text("2")
    expect(cells(page, "Details").nth(2)).to_contain_text("the bank is busy")
    press(page, "Complete by hand")
    page.keyboard.type('"paid in cash"')
    press(dialog, "Complete")
    expect(cells(page, "Step")).to_have_text(["checkout", "charge", "charge#2", "charge#3"])
    expect(cells(page, "Details").nth(1)).to_have_text("Result 'paid by visa'")
    assert run.result() == ["paid by visa", "paid in cash", "paid by amex"]


def test_doing_something_twice_does_it_once(system, web, page):
    run = system.start(approvals(), id="r")
    run.wait()
    dialog, toast = visit(page, web, "run?id=r")
    page.get_by_role("button", name="Pause").hover()
    for count in (1, 2):  # the second click comes when the button has become Resume
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(page.get_by_role("button", name="Resume", exact=True)).to_be_enabled()
    press(page, "Send input")
    page.keyboard.type("note\n")
    expect(dialog.get_by_role("alert")).to_contain_text("The value is empty")
    assert run.is_paused

    page.route("**/api/send?explain", lambda route: (route.fetch(), route.abort()), times=1)
    dialog.get_by_label("Value").fill("1")
    press(dialog, "Send")
    expect(dialog.get_by_role("alert")).to_contain_text("No answer came")
    dialog.get_by_label("Value").fill("2")
    press(dialog, "Send")
    expect(dialog.get_by_role("alert")).to_contain_text("Nothing was sent")
    expect(page.locator(".callouts")).to_contain_text("1 under note")
    page.keyboard.press("Escape")

    page.locator("#live").click()  # so that the page is out of date from here on
    expect(page.locator("#live")).to_have_text("Frozen")
    run.cancel()
    run.wait()
    press(page, "Resume")
    expect(toast).to_contain_text("Not resumed: the run had already ended")
    press(page, "Retry")
    run.retry(id="elsewhere")
    press(dialog, "Retry")
    expect(page.locator("h1")).to_have_text("elsewhere")
    expect(toast).to_contain_text("Nothing was started")
    page.get_by_role("link", name="r", exact=True).click()
    expect(page.locator(".callouts")).to_contain_text("Retried as elsewhere")
    assert system.count(retry_of=run) == 1
    press(page, "Retry again")
    expect(dialog).to_contain_text("retried already")
    press(dialog, "Retry again")
    expect(toast).to_contain_text("Retried as")
    assert system.count(retry_of=run) == 2


def test_dialogs_suggest_the_awaited_name_and_warn_of_a_retry_with_nothing_to_do(system, web, page):
    system.start(approvals(), id="r").wait()
    dialog, _ = visit(page, web, "run?id=r")
    press(page, "Send input")
    expect(dialog.get_by_label("Name")).to_have_value("approval")
    dialog.get_by_label("Value").fill("1")
    press(dialog, "Send")
    press(page, "Retry")
    expect(dialog.get_by_text("runs none of it again")).to_be_visible()
    press(dialog, "Retry anyway")
    expect(page.locator(".facts")).to_contain_text("Retry of")


def test_a_step_that_outlasts_a_cancel_can_be_killed(open_system, mount, page, signals):
    built = Workflow("stubborn")
    built.step(lambda ctx: (signals.set("began"), signals.wait("never", timeout=600)), name="work")
    system = open_system(workers=1)
    run = system.start(built, id="r")
    signals.wait("began")
    run.cancel()
    dialog, _ = visit(page, mount(system), "run?id=r")
    press(page, "Kill its steps")
    press(dialog, "Kill")
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    assert run.info().steps["work"].status == "cancelled"


def test_an_account_is_shown_before_it_is_locked_or_purged(system, mount, page):
    system.start(approvals(), account="acme").wait()
    system.schedule("yearly", "orders", "0 3 1 1 *", account="acme")
    web = mount(system, principal=lambda request: "ada")
    dialog, toast = visit(page, web, "accounts")
    press(page, "Lock an account")
    page.keyboard.type("acne\n")
    expect(dialog.get_by_role("alert")).to_contain_text("holds nothing")
    with page.expect_response("**/account?name=acne"):
        page.keyboard.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("holds nothing")
    assert system.gates.held() == {}
    dialog.get_by_label("Go ahead").check()
    press(dialog, "Lock")
    expect(toast).to_have_text("acne is locked")
    system.gates.release("acne", "dashboard")
    for count, note in enumerate(["unpaid", "audit"], 1):
        page.keyboard.press("Escape")
        press(page, "Lock an account")
        page.keyboard.type("acme")
        dialog.get_by_label("Note").fill(note)
        expect(dialog).to_contain_text("acme holds 1 run (1 waiting), 1 schedule and 0 keys")
        page.keyboard.press("Enter")
        expect(cells(page, "Note")).to_have_count(count)
    assert list(system.gates.holders("acme").values()) == ["unpaid", "audit"]
    page.get_by_role("link", name="Schedules").click()
    expect(cells(page, "Next run")).to_contain_text("locked")

    page.get_by_role("link", name="acme").click()
    press(page, "Purge")
    page.keyboard.type("acme")
    dialog.get_by_label("Compact").check()
    press(dialog, "Erase for good")
    expect(toast).to_contain_text("queued")
    page.get_by_role("link", name="Accounts").first.click()
    expect(cells(page, "Compacted")).to_have_text("yes")
    expect(cells(page, "By")).to_have_text("ada")


def test_a_purge_that_cannot_go_on_says_why(open_system, directory, mount, page):
    open_system(purge_runner=print).close()
    with perdure.connect(directory) as client:
        for account in ("acme", "bravo"):
            client.purge(account)
        visit(page, mount(client), "accounts")
        expect(cells(page, "Reason")).to_contain_text(
            ["It is behind job 1, which waits", "It waits for a host that has a purge_runner"]
        )


def test_a_user_is_told_of_missing_rights_and_of_an_expired_sign_in(system, mount, page):
    system.start(approvals(), id="r").wait()
    expired = []

    def authorize(request):
        if expired:
            return RedirectResponse("/login")
        return request.method == "GET" or request.url.path.endswith("/send")

    dialog, _ = visit(page, mount(system, authorize), "run?id=r")
    expect(page.locator("#read-only")).to_be_visible()
    expect(page.get_by_role("button", name="Pause")).to_be_disabled()
    press(page, "Send approval")
    page.keyboard.type("1")
    expired.append(True)
    press(dialog, "Send")
    expect(dialog.get_by_role("alert")).to_contain_text("sign-in has expired")
    expect(page.locator("#live")).to_have_text("Signed out")
    expired.clear()
    expect(page.locator("#signed-out")).to_be_hidden()


def test_signing_in_leads_to_the_page_that_was_asked_for(system, hosts, directory, page):
    system.start(approvals(), id="a&b").wait()
    address, token = hosts.start(SERVE, directory).stdout.readline().split()[-1].split("?token=")
    page.goto(f"{address}run?id=a%26b&step=charge")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.locator(".step h2")).to_have_text("charge")
    assert token not in page.url


def test_runs_are_searched_counted_and_acted_on_together(system, web, page):
    child = workflow("child", pay=refuse)
    system.register(child)
    parent = workflow("parent", ask=lambda ctx: ctx.call(child, tags={"day": "mon"}))
    system.start(parent, id="p", tags={"day": "mon"}).wait()
    system.start(child, tags={"day": "mon"}).wait()
    system.start(child, tags={"day": "tue"}).wait()
    system.start(approvals(), tags={"day": "mon"}).wait()
    dialog, toast = visit(page, web)
    page.get_by_label("Since").fill("1h")
    page.get_by_label("Tag").fill(" day=mon ")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Failed 3").click()
    expect(page.locator(".heading p")).to_have_text("3 runs match")
    press(page, "Retry all")
    expect(dialog).to_contain_text("2 runs to retry; skipping 1 called by a parent")
    assert system.count() == 5
    press(dialog, "Retry 2 runs")
    expect(toast).to_have_text("Retried 2 runs")
    assert system.count(retry_of="p") == 1 and system.count(tags={"day": "tue"}) == 1

    page.keyboard.type("/  p \n")
    page.locator(".related a.id").click()
    expect(page.locator(".crumbs")).to_contain_text("child")
    page.get_by_role("link", name="p", exact=True).click()
    expect(page.locator("h1")).to_have_text("p")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator('[data-key="orders"] figcaption a')).to_have_text(
        ["0 completed", "0 failed", "1 unfinished"]
    )
    expect(page.locator('[data-key="parent"] figcaption a').nth(1)).to_have_text("2 failed")


def test_a_schedule_is_paused_triggered_and_resumed_by_keyboard(system, web, page):
    system.schedule("yearly", approvals(), "0 3 1 1 *", tz="Europe/Berlin")
    visit(page, web, "schedules")
    expect(cells(page, "Next run")).to_contain_text("-01-01 03:00 CET")
    page.get_by_role("button", name="Pause").press("Enter")
    resume = page.get_by_role("button", name="Resume", exact=True)
    expect(resume).to_be_focused()
    expect(resume).to_be_enabled()
    page.keyboard.press("Enter")
    eventually(lambda: not system.schedules()[0].paused)
    for key in ("Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h1")).to_contain_text("yearly@by-hand")


def test_long_names_wrap_and_every_page_fits_a_phone(system, web, page):
    name = "W" * 100
    system.start(workflow(name, **{name: refuse}), name, id=name, account=name).wait()
    system.schedule(name, name, "0 3 1 1 *", account=name)
    system.gates.take(f"{name}2", name, name)
    run = f"run?id={name}"
    paths = ["", f"?workflow={name}", run, f"{run}&step={name}&view=history", "overview", "system"]
    paths += ["schedules", "accounts", f"account?name={name}", f"event?id={name}&n=1"]
    is_cut = """[document.documentElement, ...document.querySelectorAll(".scroll, .card, td")]
        .some((part) => part.scrollWidth > part.clientWidth + 1)"""
    page.set_viewport_size({"width": 360, "height": 740})
    for path in paths:
        page.goto(f"{web.base_url}{path}")
        assert not page.evaluate(is_cut), path
    page.goto(f"{web.base_url}{run}")
    text, frame = page.locator(".box .name"), page.locator(".box .frame")
    expect(text).to_have_text(name)
    assert text.bounding_box()["width"] < frame.bounding_box()["width"] - 34
