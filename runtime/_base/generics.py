"""The type parameters of `Workflow`, `Context` and `Run`, which default to `Any`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    In = TypeVar("In", default=Any)
    Out = TypeVar("Out", default=Any)
else:  # before Python 3.13 a TypeVar takes no default
    from typing import TypeVar

    In = TypeVar("In")
    Out = TypeVar("Out")
