"""Turning templates into responses. Whatever a template prints is escaped, and stays text."""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from http import HTTPStatus
from itertools import cycle
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from perdure._client import display
from perdure._ui import drawing, wording

# Control characters, and those that would reorder the text around them or cannot be encoded.
UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render(request: Request, template: str, status: int = 200, /, **context: object) -> Response:
    page = _templates.get_template(template)
    text = page.render(
        context, root=root_of(request), query=request.query_params, now=datetime.now(UTC)
    )
    return HTMLResponse(text, status)


def problem(request: Request, status: int, title: str, message: str = "") -> Response:
    """An error response: a page for a GET, and JSON for a change."""
    if request.method in ("GET", "HEAD"):
        return render(
            request, "problem.html", status, code=HTTPStatus(status), title=title, message=message
        )
    return Response(json.dumps({"error": message or title}), status, media_type="application/json")


def root_of(request: Request) -> str:
    """The dashboard's first page, relative to this one."""
    path: str = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    return "../" * (path.count("/") - 1) or "./"


def own_address(request: Request) -> str:
    """A relative link to the request's own page, without its token."""
    page = quote(request.scope["path"].rpartition("/")[2], safe="")
    query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
    return f"./{page}?{query}" if query else f"./{page}"


def link(page: str, /, **query: object) -> str:
    """A relative link to a page. A parameter that is None is left out, and a list repeated."""
    given = urlencode({name: value for name, value in query.items() if value is not None}, True)
    return f"./{page}?{given}" if given else f"./{page}"


def _labelled(rows: Markup, columns: Sequence[str]) -> Markup:
    """Give each cell its column's name, which a narrow screen shows in place of the heading."""
    names = cycle(columns)  # users' text is escaped already, so it holds no "<td"
    return Markup(re.sub("<td", lambda _: f'<td data-label="{escape(next(names))}"', rows))


def _visible(value: object) -> object:
    """Write unprintable characters as escapes, in everything that a template prints."""
    if isinstance(value, Markup):
        return value
    text = "" if value is None else str(value).replace("\r\n", "\n")
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("perdure._ui"),
    autoescape=True,
    auto_reload=False,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["link"] = link
_templates.filters["labelled"] = _labelled
_templates.tests["blocked"] = display.needs_person
_templates.tests["calling"] = display.waits_for_activity
_templates.filters.update(
    {
        function.__name__: function
        for function in (
            display.blemish,
            display.failures_in_words,
            display.items_of,
            display.status_of,
            display.undoing_of,
            drawing.lines,
            wording.awaited,
            wording.clip,
            wording.clock,
            wording.counted,
            wording.duration,
            wording.local_clock,
            wording.number,
            wording.relative,
            wording.sentence,
        )
    }
)


def compile_templates() -> None:
    """Do now, once for the process, what would otherwise take longer than any first page."""
    for name in _templates.list_templates():
        _templates.get_template(name)
