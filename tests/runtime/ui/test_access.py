"""Who gets in: the host's check when mounted, and the token when standalone."""

import signal
import threading

import httpx
import psutil
import pytest
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse

import perdure
from tests.runtime.ui.support import approvals, read
from tests.stores import is_directory
from tests.support import DEADLINE

PAGES = ["", "run?id=r", "event?id=r&n=1", "accounts", "schedules", "system", "metrics", "nope"]
ACTIONS = ["pause", "resume", "cancel", "send", "retry", "lock", "release", "purge", "unschedule"]

SERVE = """
    import sys
    import perdure
    from perdure._ui.serve import serve

    with perdure.connect(sys.argv[1]) as client:
        try:
            serve(client, port=0)
        except KeyboardInterrupt:
            pass
"""


def plain_check(request):
    return request.headers.get("x-role") == "operator"


async def async_check(request):
    return plain_check(request)


@pytest.mark.parametrize("check", [plain_check, async_check, lambda r: async_check(r)])
def test_the_hosts_check_guards_every_page_and_action(system, mount, check):
    run, web = system.start(approvals(), id="r"), mount(system, check)
    assert {web.get(url).status_code for url in PAGES} == {403}
    assert {web.post(f"api/{name}", json={"run": "r"}).status_code for name in ACTIONS} == {403}
    assert web.get("static/base.css").status_code == 200
    assert not run.is_paused
    web.headers["x-role"] = "operator"
    assert {web.get(url).status_code for url in PAGES[:-1]} == {200}


def test_only_true_admits_and_the_check_may_answer_for_itself(system, mount):
    def raises(request):
        raise HTTPException(401, request.app.state.name)

    checks = {"none": lambda r: None, "text": lambda r: "denied", "raises": raises}
    checks["login"] = lambda r: RedirectResponse("/login")
    web = mount(system, lambda request: checks[request.url.query](request))
    assert web.get("?none").status_code == web.get("?text").status_code == 403
    assert web.get("?login").headers["location"] == "/login"
    refused = web.get("?raises")
    assert (refused.status_code, refused.text) == (401, "the host")


def test_a_check_that_blocks_does_not_hold_up_the_hosts_loop(system, mount, signals):
    def check(request):
        signals.set(request.url.query)
        return bool(signals.wait("second"))

    web = mount(system, check)
    first = threading.Thread(target=web.get, args=["?first"])
    first.start()
    signals.wait("first")
    assert web.get("?second", timeout=DEADLINE / 2).status_code == 200
    first.join()


def test_the_check_is_required(system):
    with pytest.raises(TypeError, match="authorize"):
        perdure.dashboard(system)
    with pytest.raises(TypeError, match="authorize must be callable"):
        perdure.dashboard(system, authorize=True)


def test_writes_from_another_site_are_refused(system, web):
    run, own = system.start(approvals(), id="r"), f"http://{web.base_url.netloc.decode()}"
    for headers in [
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site", "origin": own},
        {"origin": "http://127.0.0.1"},
        {"origin": "null"},
    ]:
        assert web.post("api/pause", json={"run": "r"}, headers=headers).status_code == 403
    assert not run.is_paused
    for headers in [{"sec-fetch-site": "same-origin"}, {"origin": own}]:
        assert web.post("api/pause", json={"run": "r"}, headers=headers).status_code == 200


def test_pages_are_not_cached_framed_or_allowed_inline_code(web):
    for url in ("", "run?id=nope"):
        headers = web.get(url).headers
        policy = headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert headers["cache-control"] == "no-store"


def test_the_extra_loads_only_on_use_and_is_named_when_it_is_missing(hosts):
    script = """
        import sys
        from perdure import dashboard

        assert not {"starlette", "jinja2"} & set(sys.modules)
        sys.modules["jinja2"] = None
        try:
            dashboard(None, authorize=bool)
        except ImportError as error:
            print(error)
    """
    assert "needs jinja2; install Perdure with its extra 'ui'" in hosts.run(script)


def test_standalone_it_binds_loopback_and_wants_its_token_and_its_own_name(
    system, hosts, directory
):
    system.start(approvals(), id="r")
    server = hosts.start(SERVE, directory)
    url = httpx.URL(server.stdout.readline().split()[-1])
    listening = psutil.Process(server.pid).net_connections("tcp")
    if not is_directory(directory):  # it is also connected to the database
        listening = [each for each in listening if each.status == psutil.CONN_LISTEN]
    assert [(each.laddr.ip, each.laddr.port) for each in listening] == [("127.0.0.1", url.port)]
    bearer = {"authorization": f"Bearer {url.params['token']}"}
    with httpx.Client(base_url=url.copy_with(query=None), timeout=DEADLINE, trust_env=False) as web:
        assert {web.get(page).status_code for page in PAGES} == {401}
        assert web.post("api/pause", json={"run": "r"}).status_code == 401
        assert "not right" in read(web.get("?token=zwölf"), 401).text
        assert web.get("metrics", headers={"authorization": "Bearer wrong"}).status_code == 401
        assert "perdure_runs" in web.get("metrics", headers=bearer).text
        for host, status in {"localhost:1": 200, "[::1]:1": 200, "rebound.test": 421}.items():
            assert web.get("", headers=bearer | {"host": host}).status_code == status

        signed_in = web.get(url, follow_redirects=True)
        assert read(signed_in).rows()[0][0] == "r"
        assert not signed_in.url.query
        cookie = signed_in.history[0].headers["set-cookie"]
        assert "HttpOnly" in cookie and url.params["token"] not in cookie
    server.send_signal(signal.SIGINT)
    assert server.wait(DEADLINE) == 0


@pytest.mark.parametrize("token", ["", " ", "pasted\n", "zwölf"])
def test_a_token_that_cannot_guard_or_be_sent_is_refused(system, token):
    from perdure._ui.serve import serve

    with pytest.raises(ValueError, match="the token must be"):
        serve(system, port=0, token=token)
