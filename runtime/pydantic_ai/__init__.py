"""Durable Pydantic AI agents. It needs the extra `pydantic-ai`."""

try:
    from perdure.pydantic_ai._durability import PerdureDurability
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("pydantic", "pydantic_ai", "pydantic_core"):
        raise
    raise ModuleNotFoundError(
        "perdure.pydantic_ai needs an extra: pip install 'perdure[pydantic-ai]'", name=error.name
    ) from error

__all__ = ["PerdureDurability"]

PerdureDurability.__module__ = __name__
