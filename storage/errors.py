"""The root of Perdure's errors, and those that the store raises."""

from perdure.storage.exports import public


@public
class PerdureError(Exception):
    """The base of every error that Perdure defines."""


@public
class StorageError(PerdureError):
    """The store could not be written. The call is not known to have happened: repeat it."""


@public
class CorruptStore(PerdureError):
    """The store is damaged, or was written in a format that this release cannot read."""


class LeaseLost(BaseException):
    """Another system may own the store by now, so the engine must stop and act on nothing more.

    It is no `Exception`, since the supervisor would take that for the crash of one actor.
    """
