"""What pydantic's classes need in order to be pickled and loaded. Nothing here imports pydantic."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, cast

BUILT_FROM_A_SCHEMA = ("SchemaValidator", "SchemaSerializer")


def subscription(cls: type) -> tuple[Any, ...] | None:
    """For a class such as pydantic's `Page[Item]`, a reduction that subscripts `Page` again.

    Such a class is made on demand, so another process cannot find it by its name.
    """
    generic = vars(cls).get("__pydantic_generic_metadata__")
    if not generic or generic["origin"] is None:
        return None
    return operator.getitem, (generic["origin"], generic["args"])


def complete_model(cls: Any) -> bool:
    """Resolve a pydantic model's forward references, as a worker cannot. True if that was done."""
    is_pending = vars(cls).get("__pydantic_complete__") is False and hasattr(cls, "model_rebuild")
    return is_pending and bool(cls.model_rebuild(raise_errors=False))


def with_own_schema(obj: Any) -> tuple[Any, ...] | None:
    """For a validator or a serializer, a reduction that shares no part of its schema.

    Models that refer to each other share parts, and one would be built from a part half loaded.
    """
    kind = type(obj)
    if kind.__name__ not in BUILT_FROM_A_SCHEMA or not kind.__module__.startswith("pydantic_core"):
        return None
    build, (schema, *options) = obj.__reduce__()
    return build, (_copied(schema), *options)


def _copied(schema: Any) -> Any:
    if type(schema) is dict:  # a default value is the user's, and may be any object
        return {key: part if key == "default" else _copied(part) for key, part in schema.items()}
    return type(schema)(map(_copied, schema)) if type(schema) in (list, tuple) else schema


def origin(cls: type) -> type:
    """`Page` for `Page[Item]`, and any other class as it is."""
    again = subscription(cls)
    return cls if again is None else cast(type, again[1][0])


def is_field_info(default: object) -> bool:
    """Whether a dataclass's default is pydantic's `Field(...)`."""
    return type(default).__module__ == "pydantic.fields" and hasattr(default, "is_required")


def default_of(info: Any) -> Callable[[Any], Any] | None:
    """What makes the default of a field or a private attribute, given the instance."""
    if info.default_factory is None:
        is_required = type(info.default).__name__ == "PydanticUndefinedType"
        return None if is_required else lambda _: info.get_default()  # it copies a mutable one
    if getattr(info, "default_factory_takes_validated_data", False):
        return lambda instance: info.default_factory(_data(instance))
    return lambda _: info.default_factory()


def _data(instance: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(instance):
        return dict(vars(instance)) | _private(instance)
    names = (field.name for field in dataclasses.fields(instance))
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def _private(model: Any) -> dict[str, Any]:
    return _slot(model, "__pydantic_private__") or {}


def _slot(model: Any, name: str) -> Any:
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(model, name)


def restore(model: Any, values: dict[str, Any]) -> None:
    """Set a model's state from attributes that were stored by a class of another kind."""
    private = {name: values[name] for name in type(model).__private_attributes__ if name in values}
    state = {
        "__dict__": {name: value for name, value in values.items() if name not in private},
        "__pydantic_fields_set__": values.keys() & type(model).model_fields.keys(),
        "__pydantic_extra__": None,
        "__pydantic_private__": private or None,
    }
    model.__setstate__(state)


def conform(model: Any) -> None:
    """Fit a model's extras and private attributes to its class. A field takes its extra's value."""
    cls, extra = type(model), _slot(model, "__pydantic_extra__")
    if cls.__private_attributes__ and _slot(model, "__pydantic_private__") is None:
        object.__setattr__(model, "__pydantic_private__", {})
    if extra is None and cls.model_config.get("extra") == "allow":
        object.__setattr__(model, "__pydantic_extra__", {})
    for name, info in cls.model_fields.items() if extra else ():
        key = name if name in extra else info.alias
        if key in extra and name not in vars(model):
            vars(model)[name] = extra.pop(key)
            model.__pydantic_fields_set__.discard(key)
            model.__pydantic_fields_set__.add(name)
    if extra == {} and cls.model_config.get("extra") != "allow":
        object.__setattr__(model, "__pydantic_extra__", None)  # as in a new one, which it equals


def is_set(model: Any, name: str) -> bool:
    return name in vars(model) or name in _private(model)


def assign(model: Any, name: str, value: Any) -> None:
    """Set a field or a private attribute, as a default is: unvalidated, and not marked as set."""
    if name in type(model).__private_attributes__:
        object.__setattr__(model, "__pydantic_private__", _private(model) | {name: value})
    else:
        vars(model)[name] = value


def sort_fields(model: Any) -> None:
    """Put the fields in their declared order, since a model is dumped in the order it has them."""
    cls, values = type(model), vars(model)
    for name in dict.fromkeys([*cls.model_fields, *values]):
        if name in values:
            values[name] = values.pop(name)
