"""The command line as a function, for a framework that offers it as a command of its own."""

from perdure._cli.main import main
from perdure.storage.exports import public

__all__ = ["main"]

public(main, __name__)
