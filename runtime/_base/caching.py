"""A cached property for values that may take a while to get."""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as unlocked_cached_property
else:

    class unlocked_cached_property(functools.cached_property):
        """Before Python 3.12, the standard one has one lock for all the instances of a class."""

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


__all__ = ["unlocked_cached_property"]
