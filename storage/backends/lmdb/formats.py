"""Where a directory keeps the version of its format.

Every release reads the file `format` before it touches the store. A version after the first is
also a record among the data, so that a store which has lost that file cannot pass for an older one.
"""

from perdure.storage.backends.lmdb.directory import Directory, write_private
from perdure.storage.backends.protocol import END_OF_KEYS, FIRST_FORMAT, NEWEST_FORMAT, Batch
from perdure.storage.errors import CorruptStore

KEY = END_OF_KEYS + b"format"  # beyond every table, so no scan or copy sees it


def as_record(version: int) -> Batch:
    return {KEY: version.to_bytes(8)}


def from_record(value: bytes | None) -> int:
    return FIRST_FORMAT if value is None else int.from_bytes(value)


def check_file(directory: Directory) -> int:
    """The version that the file declares. Refuses an unknown one, and data that is gone."""
    version = _read_file(directory)
    if version is None:
        return FIRST_FORMAT  # as when its creation was cut short between two renames
    refuse_newer(directory, version)
    # LMDB would take either for a new store.
    if not directory.data.exists() or directory.data.stat().st_size == 0:
        raise directory.damaged(f"{directory.data.name} is missing or empty")
    return version


def refuse_newer(directory: Directory, version: int) -> None:
    if version > NEWEST_FORMAT:
        raise CorruptStore(
            f"the store in {directory.path} has format {version} and this release reads formats "
            f"up to {NEWEST_FORMAT}; upgrade perdure"
        )


def raise_file(directory: Directory, version: int) -> None:
    """Make the file declare `version`, unless it declares that or a later one already."""
    if (_read_file(directory) or 0) < version:
        write_private(directory.new_format, f"{version}\n")
        directory.install(directory.new_format, directory.format)


def _read_file(directory: Directory) -> int | None:
    if not directory.format.exists():
        return None
    found = directory.format.read_bytes().strip()
    if not found.isdigit() or int(found) < FIRST_FORMAT:
        raise directory.damaged("its format file does not hold a version")
    return int(found)
