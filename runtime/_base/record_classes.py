"""One description for every kind of class that declares fields, here called a record class.

The kinds are dataclasses, attrs classes, pydantic models, msgspec Structs and named tuples. They
are known by their attributes, so that neither attrs nor pydantic is imported.
"""

import copyreg
import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import MemberDescriptorType
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from perdure._base import pydantic_models

Kind: TypeAlias = Literal["dataclass", "attrs", "pydantic", "struct", "tuple"]

# Where a pickle holds the fields: in a state, by "name" or by "position"; in the "arguments" of
# the constructor; or wherever the class's "own" `__reduce__` put them.
Form: TypeAlias = Literal["name", "position", "arguments", "own"]

# Given the instance, with its earlier fields set, it makes a field's default.
Default: TypeAlias = Callable[[Any], Any]

_MARKS: dict[str, Kind] = {
    "__pydantic_generic_metadata__": "pydantic",
    "__attrs_attrs__": "attrs",
    "__dataclass_fields__": "dataclass",
    "_field_defaults": "tuple",
}
_POSITIONAL_METHODS = ("_dataclass_getstate", "_dataclass_setstate")
_GENERATED_METHODS = (*_POSITIONAL_METHODS, "slots_getstate", "slots_setstate")


class Layout(msgspec.Struct, frozen=True, array_like=True):
    """How a class's instances are pickled. It is stored; while it is equal, `pickle` loads them."""

    kind: Kind
    form: Form
    fields: tuple[str, ...]
    slots: tuple[str, ...]
    hooks: tuple[str, ...]  # which of `__setstate__` and `__setattr__` loading would call


class Field(NamedTuple):
    """One field of a dataclass, an attrs class or a pydantic model."""

    name: str
    default: Default | None
    is_private: bool = False  # a pydantic model's private attribute, which may stay unset


class RecordClass(msgspec.Struct, frozen=True, eq=False):
    """A record class as this process has it."""

    cls: Any
    layout: Layout
    fields: tuple[Field, ...]
    has_own_getstate: bool
    has_own_setstate: bool


def record_class(cls: object) -> RecordClass | None:
    """The description of `cls`, if it is a record class."""
    return _describe(cls) if isinstance(cls, type) and type(cls).__hash__ is not None else None


@functools.lru_cache(maxsize=1024)
def _describe(cls: type) -> RecordClass | None:
    if (kind := _kind(cls)) is None:
        return None
    fields = tuple(_FIELDS[kind](cls))
    members = (pair for base in cls.__mro__ for pair in vars(base).items())
    slots = {name for name, member in members if isinstance(member, MemberDescriptorType)}
    hooks = ("__setstate__", "__setattr__")
    layout = Layout(
        kind,
        _form(cls, kind),
        tuple(field.name for field in fields),
        tuple(sorted(slots)) if kind in ("dataclass", "attrs") else (),
        tuple(name for name in hooks if _owner(cls, name) is not object),
    )
    own_getstate, own_setstate = _is_own(cls, "__getstate__"), _is_own(cls, "__setstate__")
    return RecordClass(cls, layout, fields, own_getstate, own_setstate)


def _kind(cls: type) -> Kind | None:
    if issubclass(cls, msgspec.Struct):
        return "struct"
    kinds = (kind for base in cls.__mro__ for mark, kind in _MARKS.items() if mark in vars(base))
    kind = next(kinds, None)
    return None if kind == "tuple" and not issubclass(cls, tuple) else kind


def _form(cls: type, kind: Kind) -> Form:
    reducers = ["__reduce__", "__reduce_ex__"]
    if kind == "tuple":
        reducers += ["__getnewargs__", "__getnewargs_ex__"]
    if cls in copyreg.dispatch_table or any(_is_own(cls, name) for name in reducers):
        return "own"
    if kind in ("struct", "tuple"):
        return "arguments"
    methods = (_code_name(cls, name) for name in ("__getstate__", "__setstate__"))
    return "position" if any(name in _POSITIONAL_METHODS for name in methods) else "name"


def _owner(cls: type, attribute: str) -> type:
    return next((base for base in cls.__mro__ if attribute in vars(base)), object)


def _code_name(cls: type, method: str) -> str | None:
    code = getattr(getattr(cls, method, None), "__code__", None)
    return None if code is None else str(code.co_name)


def _is_own(cls: type, method: str) -> bool:
    """Whether the method comes from elsewhere than `object` and the record's library."""
    owner = _owner(cls, method)
    return not (
        owner is object
        or owner.__module__ in ("pydantic.main", "pydantic.root_model", "msgspec._core")
        or (method == "__getnewargs__" and "_field_defaults" in vars(owner))
        or _code_name(cls, method) in _GENERATED_METHODS
    )


def _constant(value: Any) -> Default:
    return lambda _: value


def _calling(factory: Any) -> Default:
    return lambda _: factory()


def _dataclass_fields(cls: Any) -> Iterator[Field]:
    missing = type(dataclasses.MISSING)  # a class that came by value has a copy of the marker
    for field in dataclasses.fields(cls):
        if pydantic_models.is_field_info(field.default):
            yield Field(field.name, pydantic_models.default_of(field.default))
        elif not isinstance(field.default_factory, missing):
            yield Field(field.name, _calling(field.default_factory))
        elif not isinstance(field.default, missing):
            yield Field(field.name, _constant(field.default))
        elif info := getattr(cls, "__pydantic_fields__", {}).get(field.name):  # in `Annotated`
            yield Field(field.name, pydantic_models.default_of(info))
        else:
            yield Field(field.name, None)


def _attrs_fields(cls: Any) -> Iterator[Field]:
    for field in cls.__attrs_attrs__:
        is_required = type(field.default).__name__ == "_Nothing"
        default = None if is_required else functools.partial(_attrs_default, field)
        yield Field(field.name, default)


def _attrs_default(field: Any, instance: Any) -> Any:
    """What the generated `__init__` would assign: the default, through the field's converter."""
    value, convert = field.default, field.converter
    if type(value).__module__ == "attr._make" and hasattr(value, "factory"):
        value = value.factory(instance) if value.takes_self else value.factory()
    if hasattr(convert, "takes_field"):
        more = [instance] * convert.takes_self + [field] * convert.takes_field
        return convert.converter(value, *more)
    return value if convert is None else convert(value)


def _pydantic_fields(cls: Any) -> Iterator[Field]:
    for name, info in cls.model_fields.items():
        yield Field(name, pydantic_models.default_of(info))
    for name, info in cls.__private_attributes__.items():
        yield Field(name, pydantic_models.default_of(info), is_private=True)


def _struct_fields(cls: Any) -> Iterator[Field]:
    names, defaults = cls.__struct_fields__, cls.__struct_defaults__
    padded = (msgspec.NODEFAULT,) * (len(names) - len(defaults)) + defaults
    for name, default in zip(names, padded, strict=True):
        if type(default).__module__ == "msgspec._core" and hasattr(default, "factory"):
            yield Field(name, _calling(default.factory))
        else:
            yield Field(name, None if default is msgspec.NODEFAULT else _constant(default))


def _tuple_fields(cls: Any) -> Iterator[Field]:
    defaults = cls._field_defaults
    for name in cls._fields:
        yield Field(name, _constant(defaults[name]) if name in defaults else None)


_FIELDS: dict[Kind, Callable[[Any], Iterator[Field]]] = {
    "dataclass": _dataclass_fields,
    "attrs": _attrs_fields,
    "pydantic": _pydantic_fields,
    "struct": _struct_fields,
    "tuple": _tuple_fields,
}
