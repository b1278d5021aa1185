"""A workflow's code, loaded and ready to call."""

import contextlib
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from perdure._base.errors import MissingCode
from perdure._define.functions import ActivityDefinition, definition_of, find_by_name
from perdure._define.graph import StepNames
from perdure._step.ambient import WorkingDirectory

# `around_step`, which is given a `Context`.
AroundStep: TypeAlias = Callable[
    [Any],
    contextlib.AbstractContextManager[object] | contextlib.AbstractAsyncContextManager[object],
]


class Extras(NamedTuple):
    """What travels with a workflow's functions."""

    give_up_on: Mapping[str, tuple[type[BaseException], ...]] = {}  # by function
    undoable: Sequence[ActivityDefinition] = ()  # those activities with an `undo` that it refers to


class Program:
    """A workflow's functions, by the engine's key for each. Only a worker's has a `directory`."""

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        around_step: AroundStep | None = None,
        extras: Extras = Extras(),  # noqa: B008 (it is immutable)
        directory: WorkingDirectory | None = None,
    ) -> None:
        self.functions, self.around_step = functions, around_step
        self.extras, self.directory = extras, directory
        self.names = StepNames(item for item in functions.items() if not item[0].startswith("\0"))

    def find_activity(self, module: str, qualname: str, name: str) -> ActivityDefinition | None:
        """Today's code of an activity with an `undo`, which may have moved or been renamed."""
        known = [each for each in self.extras.undoable if name in each.names]
        if in_place := [each for each in known if each.module == module]:
            return in_place[0] if len(in_place) == 1 else None
        with contextlib.suppress(ImportError, ValueError):
            importlib.import_module(module)
        found = definition_of(find_by_name(module, qualname))
        if isinstance(found, ActivityDefinition) and found.undo is not None and name in found.names:
            return found
        return known[0] if len(known) == 1 else None

    def find_undo(self, module: str, qualname: str, name: str) -> ActivityDefinition:
        """The same, for a call that is to be undone. Without it, the run is blocked."""
        if (activity := self.find_activity(module, qualname, name)) is None:
            raise MissingCode(
                f"there is no activity {name!r} with an undo now; bring it back, or give its new "
                f"definition aliases=[{name!r}]"
            )
        return activity
