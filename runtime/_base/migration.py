"""Loads a value whose record classes have changed, by matching stored fields to present ones.

Each instance is completed as soon as its state is set, which is before it can be hashed as a key.
Only pickle's Python unpickler has a place for that, so this is the slow way to load.
"""

import contextlib
import inspect
import pickle
from collections.abc import Callable, Sequence
from types import MemberDescriptorType
from typing import IO, Any, ClassVar, TypeAlias

from msgspec.structs import replace

from perdure._base import pydantic_models
from perdure._base.positions import infer_names
from perdure._base.record_classes import Field, Layout, RecordClass, record_class

Layouts: TypeAlias = dict[str, Layout]  # by "module:qualified name"

_ATTRS_HASH_CACHE = "_attrs_cached_hash"
_Unpickler: Any = pickle._Unpickler  # its stack and its opcodes' methods have no declared types


class Mismatch(Exception):
    """A stored instance cannot be fitted to its class as that is now."""

    def __init__(self, record: RecordClass, problem: str) -> None:
        super().__init__(f"a stored {record.cls.__module__}.{record.cls.__qualname__} {problem}")


class MigratingUnpickler(_Unpickler):  # type: ignore[misc]
    """Takes over the three opcodes that make a record: NEWOBJ, REDUCE and BUILD."""

    def __init__(self, file: IO[bytes], layouts: Layouts) -> None:
        super().__init__(file)
        self._layouts = layouts
        self._stored: dict[type, Layout | None] = {}
        self._unbuilt: dict[int, tuple[Any, _Migration]] = {}

    def load(self) -> Any:
        value = super().load()
        for instance, migration in self._unbuilt.values():  # an empty state is not stored
            migration.fill(instance)
        return value

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if record := record_class(found):
            layout = self._layouts.get(f"{module}:{name}")
            self._stored[found] = _merged(record, layout, self._stored.get(found, layout))
        return found

    def _migration(self, cls: Any) -> "_Migration | None":
        """None if `cls` is no record class, or its instances were pickled in a way of their own."""
        if (record := record_class(cls)) is None:
            return None
        stored = self._stored.get(pydantic_models.origin(cls))
        return None if (stored or record.layout).form == "own" else _Migration(record, stored)

    def _load_newobj(self) -> None:
        migration = self._migration(self.stack[-2])
        if migration and (migration.is_from_arguments() or migration.was_a_tuple(self.stack[-1])):
            self.stack[-2:] = [migration.construct(migration.named(self.stack[-1]))]
            return
        if migration and migration.record.layout.form == "arguments":
            raise Mismatch(migration.record, "was of another kind of class; change it back")
        self.load_newobj()
        if migration:
            instance = self.stack[-1]
            self._unbuilt[id(instance)] = instance, migration
            if migration.stored and not migration.stored.fields:
                migration.fill_stateless(instance)

    def _load_reduce(self) -> None:
        maker, arguments = self.stack[-2:]
        by_keyword = getattr(maker, "__module__", None) == "msgspec._utils"  # a `kw_only` Struct
        migration = self._migration(arguments[0] if by_keyword else maker)
        if migration and migration.is_from_arguments():
            values = arguments[1] if by_keyword else migration.named(arguments)
            self.stack[-2:] = [migration.construct(values)]
        else:
            self.load_reduce()

    def _load_build(self) -> None:
        instance, state = self.stack[-2:]
        if (unbuilt := self._unbuilt.pop(id(instance), None)) is None:
            self.load_build()
            return
        migration = unbuilt[1]
        if migration.record.has_own_setstate or not migration.restore(instance, state):
            self.load_build()
        else:
            self.stack.pop()
        migration.fill(instance)

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = _Unpickler.dispatch | {
        pickle.NEWOBJ[0]: _load_newobj,
        pickle.REDUCE[0]: _load_reduce,
        pickle.BUILD[0]: _load_build,
    }


def _merged(record: RecordClass, one: Layout | None, other: Layout | None) -> Layout | None:
    """One layout for two stored classes whose names now lead to the same class."""
    if one == other or one is None or other is None:
        return one or other
    if one.form == other.form == "name":
        return replace(one, fields=tuple(name for name in one.fields if name in other.fields))
    if (one.form, one.fields) == (other.form, other.fields):
        return one
    raise Mismatch(record, "was one of two classes with different fields; keep them apart")


class _Migration:
    """From a stored layout to the present class. Earlier releases stored no layout."""

    def __init__(self, record: RecordClass, stored: Layout | None) -> None:
        self.record = record
        self.stored = stored

    def is_from_arguments(self) -> bool:
        """Whether the fields were stored as a constructor's arguments, rather than as a state."""
        return (self.stored or self.record.layout).form == "arguments"

    def was_a_tuple(self, arguments: Sequence[Any]) -> bool:
        """Whether `__new__` was given arguments, with no layout, that it would now ignore."""
        return bool(arguments) and not self.stored and self.record.cls.__new__ is object.__new__

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        """Values that were stored by position, under the names that they had then."""
        names = self.stored.fields if self.stored else infer_names(self.record, values)
        if names is None or len(names) != len(values):
            raise Mismatch(
                self.record,
                f"has {len(values)} values without names, and which of the fields "
                f"{', '.join(self.record.layout.fields)} they belong to is not certain; "
                "give the class the fields that it had",
            )
        return {name: value for name, value in zip(names, values, strict=True) if name}

    def construct(self, values: dict[str, Any]) -> Any:
        """An instance, from what was stored of a Struct or a named tuple."""
        cls, fields, kind = self.record.cls, self.record.fields, self.record.layout.kind
        if kind not in ("struct", "tuple"):
            instance = cls.__new__(cls)
            self.restore(instance, values)
            self.fill(instance)
            return instance
        self._require([f for f in fields if f.name not in values])
        values = {
            f.name: values[f.name] if f.name in values else self._default(f, None) for f in fields
        }
        return cls(**values) if kind == "struct" else cls.__new__(cls, *values.values())

    def restore(self, instance: Any, state: Any) -> bool:
        """Set a state in any of the libraries' forms. False if it is in none of them."""
        match state:
            case {"__dict__": dict(values), "__pydantic_fields_set__": _}:
                if self.record.layout.kind == "pydantic":
                    return False
                private, extra = state.get("__pydantic_private__"), state.get("__pydantic_extra__")
                values = (private or {}) | (extra or {}) | values
            case dict(values):
                pass
            case tuple((None | dict() as attributes, dict(slots))):
                values = (attributes or {}) | slots
            case list() | tuple() if not self.stored or self.stored.form == "position":
                values = self.named(state)
            case _:
                return False
        if self.record.layout.kind == "pydantic":
            pydantic_models.restore(instance, values)
        else:
            for name, value in values.items():
                _store(instance, name, value)
        return True

    def fill_stateless(self, instance: Any) -> None:
        """Give defaults to an instance that had no fields, and so may get no state at all."""
        record = self.record
        if not record.has_own_setstate and all(field.default for field in record.fields):
            self.fill(instance)

    def fill(self, instance: Any) -> None:
        """Give its default to each field that the class has gained."""
        if self.stored is None and self.record.has_own_getstate:
            return  # it may have left a field out on purpose
        is_model = self.record.layout.kind == "pydantic"
        if is_model:
            pydantic_models.conform(instance)
        is_set = pydantic_models.is_set if is_model else _is_set
        assign = pydantic_models.assign if is_model else object.__setattr__
        missing = [
            f for f in self.record.fields if self._is_new(f) and not is_set(instance, f.name)
        ]
        if self.stored:  # without a layout, a field with no default may simply have been unset
            self._require(missing)
        for field in missing:
            if field.default:
                assign(instance, field.name, self._default(field, instance))
        if is_model:
            pydantic_models.sort_fields(instance)
        elif self.record.layout.kind == "attrs" and _caches_its_hash(self.record.cls):
            object.__setattr__(instance, _ATTRS_HASH_CACHE, None)

    def _is_new(self, field: Field) -> bool:
        if self.stored is None or field.name not in self.stored.fields:
            return True
        # An unset field of a dataclass reads as its default, until a slot takes that one's place.
        return (
            self.stored.kind == "dataclass"
            and field.default is not None
            and field.name in self.record.layout.slots
            and field.name not in self.stored.slots
        )

    def _require(self, missing: list[Field]) -> None:
        if names := [repr(f.name) for f in missing if not f.default and not f.is_private]:
            raise Mismatch(
                self.record,
                f"lacks the field {names[0]}, which has no default; give it one"
                if len(names) == 1
                else f"lacks the fields {', '.join(names)}, which have no defaults; give them some",
            )

    def _default(self, field: Field, instance: Any) -> Any:
        assert field.default
        try:
            return field.default(instance)
        except Exception as error:
            problem = f"lacks the field {field.name!r}, whose default raised {error!r}; fix it"
            raise Mismatch(self.record, problem) from error


def _store(instance: Any, name: str, value: Any) -> None:
    """Put a stored attribute in its slot or in `__dict__`. One that has no place is dropped."""
    is_slot = isinstance(getattr(type(instance), str(name), None), MemberDescriptorType)
    if not is_slot and type(instance).__dictoffset__:
        vars(instance)[name] = value
    else:
        with contextlib.suppress(AttributeError):
            object.__setattr__(instance, name, value)


def _is_set(instance: Any, name: str) -> bool:
    """Whether the instance itself has the attribute, with no help from `__getattr__`."""
    cls = type(instance)
    if cls.__dictoffset__ and name in vars(instance):
        return True
    member = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    if not inspect.isdatadescriptor(member):
        return False
    try:
        object.__getattribute__(instance, name)
    except (AttributeError, KeyError):
        return False
    return True


def _caches_its_hash(cls: type) -> bool:
    code = getattr(cls.__hash__, "__code__", None)
    return code is not None and _ATTRS_HASH_CACHE in code.co_names
