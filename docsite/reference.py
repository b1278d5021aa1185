"""Rewrites the parts of docs/api.md that come from docstrings.

It looks at the imported objects, since most methods are made at import time, in a blocking and an
awaitable form, and a reader of the source would not find them.
"""

import dataclasses
import enum
import inspect
import logging
import pkgutil
import re

import perdure

log = logging.getLogger("mkdocs.reference")

PART = re.compile(r"^(<!-- docstrings: ([\w. ]+) -->\n).*?^(<!-- end -->)", re.M | re.S)
SECTION = re.compile(r"^(?:Args|Attributes):\n((?: {4}.*\n?)+)", re.M)
WIDTH = 80
UNTOLD = ("None", "NoneType", "Any", "_empty")  # results that a signature leaves out

# Users are given these, and never make one.
HANDLES = """
    Call Client CompletionFences Context EffectsHandle Event ExecutorHost Outcome Output PurgeJob
    PurgeQueue Run StoredValue TaskExecutor
"""


def refreshed(page):
    """The page, with each marked part written anew."""
    listed = [name for _, names, _ in PART.findall(page) for name in names.split()]
    classes = {name for name in listed if inspect.isclass(_find(name)) and not _is_error(name)}

    def part(found):
        names = found[2].split()
        if all(map(_is_error, names)):
            text = _table(("Error", "Kind of", "Meaning"), map(_error, names))
        else:
            text = "\n\n".join(_entry(name, classes - {name}) for name in names)
        return f"{found[1]}\n{text}\n\n{found[3]}"

    return PART.sub(part, page)


def _find(name):
    return pkgutil.resolve_name(f"perdure.{name}")


def _is_error(name):
    return inspect.isclass(value := _find(name)) and issubclass(value, Exception)


def _error(name):
    bases = ", ".join(f"`{base.__name__}`" for base in _public_bases(_find(name)))
    return f"`{name}`", bases, " ".join(_docstring(name, _find(name)).split())


def _entry(name, classes):
    value = _find(name)
    if not inspect.isclass(value):
        # The word keeps the anchors of `workflow` and `Workflow` apart.
        parts = [f"### Function `{name}`", _signature(value.__name__, value)]
        parts += _described(name, value)
    elif issubclass(value, enum.Enum):
        members = ", ".join(f"`{member}`" for member in value)
        parts = [f"### `{name}`", *_described(name, value), f"It is a `StrEnum`: {members}."]
    else:
        parts = [f"### `{name}`"]
        if _is_made_by_users(value):
            parts.append(_signature(value.__name__, value))
        parts += [*_described(name, value), *_members(value)]
    return "\n\n".join(
        part if part.startswith(("#", "```")) else _linked(classes, part) for part in parts
    )


def _members(cls):
    """Its own methods and properties, but not those that only implement a base or a protocol."""
    inherited = {name for base in cls.__mro__[1:] for name in vars(base)}
    if cls is perdure.ExecutorHost or hasattr(cls, "submit"):  # docs/executors.md has these
        inherited |= {*dir(perdure.TaskExecutor), *dir(perdure.ExecutorHost), "delay"}
    for name, member in sorted(vars(cls).items()):
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        is_property = hasattr(member, "fget") or hasattr(member, "func")
        if (is_method or is_property) and not name.startswith("_") and name not in inherited:
            yield f"#### `{cls.__name__}.{name}`"
            if is_method:
                yield _signature(name, getattr(cls, name))
            yield from _described(f"{cls.__name__}.{name}", getattr(cls, name))


def _docstring(name, value):
    if not (text := inspect.cleandoc(value.__doc__ or "")):
        log.warning("%s has no docstring", name)
    return text


def _described(name, value):
    """The docstring, with a table of its arguments or of the record's fields."""
    text = _docstring(name, value)
    section = SECTION.search(text)
    rows = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section[1], re.M) if section else []
    meanings = {word: " ".join(meaning.split()) for word, meaning in rows}
    yield SECTION.sub("", text).strip()
    if fields := _fields(value):
        for word in meanings.keys() - fields.keys():
            log.warning("%s has no field %s", name, word)
        if meanings:
            rows = [(f"`{word}`", kind, meanings.get(word, "")) for word, kind in fields.items()]
            yield _table(("Field", "Type", "Meaning"), rows)
        elif not _is_made_by_users(value):
            yield _table(("Field", "Type"), [(f"`{word}`", kind) for word, kind in fields.items()])
    elif meanings:
        yield _table(("Name", "Meaning"), [(f"`{word}`", it) for word, it in meanings.items()])


def _fields(value):
    is_record = dataclasses.is_dataclass(value) or hasattr(value, "__struct_fields__")
    annotations = inspect.get_annotations(value) if is_record else {}
    return {
        name: " or ".join(f"`{each}`" for each in _type(kind).split(" | "))
        for name, kind in annotations.items()
        if not name.startswith("_")
    }


def _type(annotation):
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"\b(?:\w+\.)+|(?<!\w)[~+-]", "", text)
    return re.sub(r"Optional\[(.*)\]", r"\1 | None", text)


def _result(annotation):
    """What the blocking form of an operation gives."""
    text = re.sub(r"^(?:Op\[|Generator\[Any, Any, )(.*)\]$", r"\1", _type(annotation))
    return re.sub(r"^Pages\[", "Iterator[", text)


def _signature(name, value):
    """Parameters have no annotations, since many name types that only type checkers need."""
    words, signature = [], inspect.signature(value)
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={_shown(each.default)}"
        if each.name != "self":
            words.append(f"{stars}{each.name}{default}")
    lines = [f"{name}("]
    for word in words:
        if len(lines[-1]) + len(word) > WIDTH:
            lines.append("    ")
        lines[-1] += f"{word}, "
    text = "\n".join(line.rstrip() for line in lines).removesuffix(",") + ")"
    if (result := _result(signature.return_annotation)) not in UNTOLD:
        text += f" -> {result}"
    return f"```text\n{text}\n```"


def _shown(default):
    if isinstance(default, perdure.Retry):
        return "Retry()" if default == perdure.Retry() else f"Retry(attempts={default.attempts})"
    return "..." if type(default) is object else repr(default).replace("'", '"')


def _table(heads, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def _linked(classes, text):
    def link(code):
        anchor = code[1].replace(".", "").lower()
        return f"[{code[0]}](#{anchor})" if code[2] in classes else code[0]

    return re.sub(r"`((\w+)(?:\.\w+)?)`", link, text)


def _public_bases(cls):
    for base in cls.__bases__:
        yield from [base] if base.__module__ in ("perdure", "builtins") else _public_bases(base)


def _is_made_by_users(cls):
    return cls.__name__ not in HANDLES.split() and not hasattr(cls, "__struct_fields__")
