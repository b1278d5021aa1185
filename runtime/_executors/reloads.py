"""Notices `importlib.reload` in the host, after which only a new worker has today's code."""

from perdure._worker.sources import loaded_modules


class ReloadDetector:
    """Remembers each module's spec, since a module gets a new one whenever it is loaded."""

    def __init__(self) -> None:
        self._specs: dict[str, object] = {}

    def any_since_last_check(self) -> bool:
        now = {name: namespace.get("__spec__") for name, namespace in loaded_modules()}
        before, self._specs = self._specs, self._specs | now
        return any(self._specs[name] is not spec for name, spec in before.items())
