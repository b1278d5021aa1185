"""The dashboard as an operator uses it, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import conftest
from tests.runtime.ui.support import AWKWARD, approvals, refuse, workflow
from tests.support import DEADLINE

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
