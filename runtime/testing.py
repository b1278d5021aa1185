"""Tools for testing workflows."""

from perdure._testing.crashes import crash_actor
from perdure._testing.direct import context
from perdure._testing.system import SimulatedSystem
from perdure.storage.exports import public

__all__ = ["SimulatedSystem", "context", "crash_actor"]

for _definition in (SimulatedSystem, context, crash_actor):
    public(_definition, __name__)
