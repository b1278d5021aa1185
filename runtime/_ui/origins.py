"""Tells a request that the dashboard's own page made from one that another site's page made.

Browsers set `Sec-Fetch-Site` and `Origin`, and pages cannot. The first settles it, but is sent only
over TLS or to localhost. Otherwise `Origin` is compared with `Host`, whose port a proxy may have
dropped or changed. The other headers that are read here bear on the port alone. A page of another
origin can send them, or a JSON body, only after a CORS preflight, which the dashboard never grants.
"""

from urllib.parse import urlsplit

from starlette.datastructures import Headers

DEFAULT_PORTS = {"http": 80, "https": 443}


def is_cross_site(headers: Headers) -> bool:
    """Whether a page of another site made the request.

    One with neither `Sec-Fetch-Site` nor `Origin` is not a browser's, and passes.
    """
    if (site := headers.get("sec-fetch-site")) is not None:
        return site != "same-origin"
    try:
        return "origin" in headers and not _is_own_origin(headers)
    except ValueError:  # a malformed address or port
        return True


def _is_own_origin(headers: Headers) -> bool:
    """Whether `Origin` names this server, allowing for a proxy that changes the port."""
    origin, host = urlsplit(headers["origin"]), urlsplit(f"//{headers.get('host', '')}")
    if origin.scheme not in DEFAULT_PORTS or not host.hostname or origin.hostname != host.hostname:
        return False
    if origin.netloc == host.netloc or headers.get("x-requested-with") == "perdure":
        return True
    ports = {host.port, *_forwarded_ports(headers)} - {None}
    return not ports or (origin.port or DEFAULT_PORTS[origin.scheme]) in ports


def _forwarded_ports(headers: Headers) -> list[int | None]:
    """The port that the browser asked for, as the outermost proxy reports it."""
    host, port = (headers.get(f"x-forwarded-{part}", "").split(",")[0] for part in ("host", "port"))
    return [urlsplit(f"//{host}").port, int(port) if port else None]
