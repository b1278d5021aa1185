"""Requests as they arrive through a proxy, from a browser that sends no Sec-Fetch-Site."""

import httpx

from tests.runtime.ui.support import approvals
from tests.runtime.ui.test_access import SERVE
from tests.support import DEADLINE

OWN_SCRIPT = {"x-requested-with": "perdure"}

WRITES = [
    ("http://ops.test:8080", "ops.test", {}, 200),
    ("http://[::1]:8080", "[::1]", {}, 200),
    ("https://ops.test", "OPS.test:443", {}, 200),
    ("http://ops.test:8080", "ops.test:80", OWN_SCRIPT, 200),
    ("http://ops.test:8080", "ops.test:80", {"x-forwarded-host": "ops.test:8080, inner"}, 200),
    ("http://ops.test:8080", "ops.test", {"x-forwarded-port": "8080"}, 200),
    ("http://ops.test:9000", "ops.test", {"x-forwarded-port": "8080"}, 403),
    ("http://ops.test:9000", "ops.test:8080", {}, 403),
    ("http://ops.test:9000", "ops.test", {"sec-fetch-site": "same-site"} | OWN_SCRIPT, 403),
    ("http://other.test", "ops.test", {"x-forwarded-host": "other.test"} | OWN_SCRIPT, 403),
    ("http://ops.test.other.test", "ops.test", {}, 403),
    ("http://ops.test:port", "ops.test:8080", {}, 403),
    ("null", "ops.test", OWN_SCRIPT, 403),
]


def test_a_write_is_admitted_when_only_the_proxy_changed_the_port(system, web):
    run = system.start(approvals(), id="r")
    for origin, host, more, status in WRITES:
        run.resume()
        headers = {"origin": origin, "host": host} | more
        answer = web.post("api/pause", json={"run": "r"}, headers=headers)
        assert (answer.status_code, run.is_paused) == (status, status == 200), headers


def test_where_the_port_is_unknown_another_ports_page_can_send_nothing_that_acts(system, web):
    run = system.start(approvals(), id="r")
    headers = {"origin": "http://ops.test:9000", "host": "ops.test"}
    preflight = web.options(
        "api/pause", headers=headers | {"access-control-request-method": "POST"}
    )
    assert preflight.is_error and "access-control-allow-origin" not in preflight.headers
    plain = headers | {"content-type": "text/plain"}
    assert web.post("api/pause", content='{"run": "r"}', headers=plain).status_code == 415
    assert not run.is_paused


def test_a_redirect_keeps_the_address_that_the_browser_used(web):
    for method, path, target in [
        ("GET", "run/?id=a%2Fb", "run?id=a%2Fb"),
        ("POST", "api/pause/", "api/pause"),
    ]:
        answer = web.request(method, path, headers={"host": "ops.test"})
        public = httpx.URL("https://ops.test:8443/prefix/")
        assert answer.status_code == 307
        assert public.join(path).join(answer.headers["location"]) == public.join(target)


def test_standalone_it_takes_a_proxys_name_and_still_wants_its_token(system, hosts, directory):
    url = httpx.URL(hosts.start(SERVE, directory).stdout.readline().split()[-1])
    with httpx.Client(headers={"host": "ops.test"}, timeout=DEADLINE, trust_env=False) as web:
        refused = web.get(url, headers={"x-forwarded-for": "10.0.0.1"})  # a page could send that
        assert refused.status_code == 421 and "Via" in refused.text
        web.headers["via"] = "1.1 proxy"
        assert web.get(url.copy_with(query=None)).status_code == 401
        assert web.get(url).headers["location"] == "./"
