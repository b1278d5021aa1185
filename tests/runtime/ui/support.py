"""Workflows to look at, and a reader of pages."""

from html.parser import HTMLParser

from perdure import Retry, Workflow

ONCE = Retry(attempts=1)

# Each is a legal id or name, and each breaks some way of putting one into a path or a page.
AWKWARD = [
    "a/b/../c",
    "..",
    "50%25 + more?x=1&y=2#z",
    " zwölf 十二 🎉 ",
    "line\r\nbreak",
    "\"'><img src=x onerror=alert(1)>",
    "{{ 7 * 7 }}",
]

# A host's script. It leaves the run "r" with one item completed, two running and one not begun.
DIES_IN_A_MAP = """
    import os, sys, time
    from perdure import ActorSystem, Queue, Workflow

    built, options = Workflow("slow"), {"executor": "threads", "queue": Queue("q", concurrency=2)}
    built.step(lambda ctx: [0, 600, 600, 600], name="items", executor="threads")
    built.map(lambda ctx, item: time.sleep(item), name="each", over="items", **options)
    system = ActorSystem(sys.argv[1], [built])
    run = system.start(built, id="r")
    while run.info().steps["each"].items != {"completed": 1, "running": 2, "pending": 1}:
        system.flush()
    os._exit(0)
"""


def workflow(name="orders", /, **steps):
    """A sequence of steps that run on threads, and are tried once."""
    built, previous = Workflow(name), []
    for step, function in steps.items():
        built.step(function, name=step, after=previous, retry=ONCE, executor="threads")
        previous = [step]
    return built


def approvals():
    return workflow(charge=lambda ctx: "paid", approve=lambda ctx: ctx.wait("approval"))


def refuse(ctx):
    raise ConnectionError("the gateway is down")


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.children = tag, attributes, []

    def __getitem__(self, attribute):
        return self.attributes[attribute]

    def _strings(self):
        for child in self.children:
            yield from [child] if isinstance(child, str) else child._strings()

    @property
    def text(self):
        return " ".join("".join(self._strings()).split())

    def all(self, selector):
        """The descendants that match a tag or a .class, or several, each inside the last."""
        first, _, rest = selector.partition(" ")
        found = []
        for child in self.children:
            if isinstance(child, Element):
                classes = child.attributes.get("class", "").split()
                if first == child.tag or first in (f".{name}" for name in classes):
                    found += child.all(rest) if rest else [child]
                else:
                    found += child.all(selector)
        return found

    def texts(self, selector):
        return [element.text for element in self.all(selector)]

    def rows(self):
        return [row.texts("td") for row in self.all("tbody tr")]

    def link(self, text):
        return next(a for a in self.all("a") if a.text == text).attributes.get("href")


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, dict(attributes))
        self.open[-1].children.append(element)
        if tag not in ("img", "input", "link", "meta"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def read(response, status=200):
    """The <main> of a page."""
    assert response.status_code == status, response.text
    parser = _Parser()
    parser.feed(response.text)
    [main] = parser.open[0].all("main")
    return main
