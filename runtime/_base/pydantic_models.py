"""What pydantic's classes need in order to be pickled. Nothing here imports pydantic."""

import operator
from typing import Any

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
