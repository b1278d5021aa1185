"""Notices `importlib.reload` in the host, after which only a new worker has today's code."""

from perdure._worker.sources import loaded_modules
from perdure.actors.protocol.code import Code


class Reloads:
    def __init__(self) -> None:
        self._code: dict[str, Code] = {}
        self._specs: dict[str, object] = {}

    def came_before(self, code: Code) -> bool:
        """Whether `code` is newly registered, and a module was reloaded since the last that was."""
        if self._code.get(code.workflow) is code:
            return False
        self._code[code.workflow] = code
        before, self._specs = self._specs, self._specs | _read_specs()
        return any(self._specs[name] is not spec for name, spec in before.items())


def _read_specs() -> dict[str, object]:
    """A module gets a new spec whenever it is loaded."""
    return {name: namespace.get("__spec__") for name, namespace in loaded_modules()}
