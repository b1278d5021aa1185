"""Holds workers to the version of each module that their host has loaded.

A worker imports from disk, perhaps long after the host did. So code is shipped with a digest of
each of the application's source files, and a worker refuses to import one that differs.
"""

import contextlib
import os
import site
import sys
import threading
from collections.abc import Collection, Iterator
from functools import cache
from hashlib import blake2b
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from perdure._base.errors import MissingCode
from perdure._define.workflow import IMPORTED_AT

ALREADY_EDITED = b""  # in place of a digest, when the host's version was gone before it was read


class Source(NamedTuple):
    """The file that a module was loaded from, as it was then."""

    path: bytes
    digest: bytes


Sources: TypeAlias = dict[str, Source]  # by module


class LoadedSources:
    """The source of each module of the application, read once for each time that it is loaded.

    The application is all that lies outside the directories of installed libraries, and any
    installed package that holds a step.
    """

    _modules_seen: int | None  # at the last `read` inside `without_reloads`

    def __init__(self) -> None:
        self.latest: Sources = {}  # replaced, never changed, so any thread may read it
        self._specs: dict[str, object] = {}
        self._packages: set[str] = set()
        self._reset_lock()
        os.register_at_fork(after_in_child=self._reset_lock)

    def read(self, step_modules: Collection[str]) -> Sources:
        with self._lock:
            packages = {name.partition(".")[0] for name in step_modules} - self._packages
            if self._modules_seen == len(sys.modules) and not packages:
                return self.latest
            self._packages |= packages
            sources, specs = {}, {}
            for name, namespace in loaded_modules():
                spec = specs[name] = namespace.get("__spec__")
                source = self.latest.get(name)
                if (
                    spec is not self._specs.get(name)
                    or (packages and source is None and name.partition(".")[0] in packages)
                    or (source is not None and source.digest == ALREADY_EDITED)
                ):
                    source = self._source_of(name, spec, namespace)
                if source is not None:
                    sources[name] = source
            self.latest, self._specs = sources, specs
            if self._modules_seen is not None:
                self._modules_seen = len(sys.modules)
            return sources

    @contextlib.contextmanager
    def without_reloads(self) -> Iterator[None]:
        """For many calls of `read` in a row, which then look again only after an import."""
        with self._lock:
            self._modules_seen = 0
            try:
                yield
            finally:
                self._modules_seen = None

    def _source_of(self, name: str, spec: object, namespace: dict[str, Any]) -> Source | None:
        package = name.partition(".")[0]
        if not isinstance(spec, ModuleSpec) or spec.name != name or package == "perdure":
            return None
        path = spec.origin or ""
        if not path.endswith(".py") or package in sys.stdlib_module_names:
            return None
        if package not in self._packages and path.startswith(_library_directories()):
            return None
        try:
            with open(path, "rb") as file:
                text, changed_at = file.read(), os.fstat(file.fileno()).st_ctime
        except OSError:  # it is gone, or in an archive
            return None
        is_suspect = changed_at > IMPORTED_AT and type(spec.loader) is SourceFileLoader
        is_edited = is_suspect and not _defines(text, path, namespace)
        digest = ALREADY_EDITED if is_edited else _digest(text)
        return Source(os.fsencode(os.path.abspath(path)), digest)

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()
        self._modules_seen = None


LOADED = LoadedSources()


class SourceCheck:
    """A worker's first import finder. It finds nothing, and only stops the import of an edit."""

    def __init__(self) -> None:
        self.expected: Sources = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if (source := self.expected.get(name)) is None:
            return
        file = Path(os.fsdecode(source.path))
        try:
            text = file.read_bytes()
        except OSError:  # the import will say so, unless this machine has its copy elsewhere
            return
        if _digest(text) != source.digest:
            raise MissingCode(
                f"{file} has been edited since the host loaded it; restart the host, or register "
                f"the workflow again after reloading module {name!r} or undoing the edit"
            )


def loaded_modules() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each module's name and namespace. Plain access to a lazy module would load it."""
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            yield name, object.__getattribute__(module, "__dict__")


@cache
def _library_directories() -> tuple[str, ...]:
    found = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(directory, "") for directory in found if directory)


def _digest(text: bytes) -> bytes:
    return blake2b(text, digest_size=16).digest()


def _defines(text: bytes, path: str, namespace: dict[str, Any]) -> bool:
    """Whether `text` compiles to the functions and methods that a loaded module has."""
    try:
        codes = [compile(text, path, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return False
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    entries = list(namespace.items())
    classes = [value for _, value in entries if issubclass(type(value), type)]
    entries += [entry for cls in classes for entry in list(vars(cls).items())]
    loaded = [
        value.__code__
        for name, value in entries
        if type(value) is FunctionType and value.__code__.co_name == name
    ]
    # A reload leaves behind whatever the new text does not define, so that proves nothing.
    names = {code.co_qualname for code in codes}
    return {c for c in loaded if c.co_filename == path and c.co_qualname in names} <= set(codes)
