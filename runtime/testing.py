"""Tools for testing workflows."""

from perdure._testing.crashes import crash_actor
from perdure._testing.direct import context
from perdure._testing.system import SimulatedSystem

__all__ = ["SimulatedSystem", "context", "crash_actor"]
