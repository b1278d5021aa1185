"""Looks for damage in the data file before LMDB meets it, since LMDB would end the process."""

import itertools
import sys

from perdure.storage.backends.lmdb import seal
from perdure.storage.backends.lmdb.database import ChecksummedDatabase
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.protocol import END_OF_KEYS, FIRST_KEY

# After a crash a store up to this size is verified whole, in well under a second.
QUICK_TO_VERIFY = 16 * 2**20
# Where LMDB's headers keep the kinds of its free list and of our tree, and what those must be.
TREE_KINDS, KIND_BITS = {44: 0x08, 92: 0x00}, 0x7F


def check_on_opening(directory: Directory, database: ChecksummedDatabase) -> None:
    """Verify the file if there is cause to doubt it, or if that is cheap after a crash."""
    env, size = database.file.env, directory.data.stat().st_size
    info, page_size = env.info(), env.stat()["psize"]
    _check_tree_kinds(directory, page_size)
    if (sealed := seal.read(directory)) is None:
        # A healthy file can be short too, so shortness is only a reason to look.
        doubtful = size < (info["last_pgno"] + 1) * page_size or size <= QUICK_TO_VERIFY
    else:
        last_commit, untouched = sealed
        if last_commit != info["last_txnid"]:
            raise directory.damaged("its last commit is not the one it was closed with")
        doubtful = not untouched
    if doubtful and info["last_txnid"]:
        verify(directory, database)


def verify(directory: Directory, database: ChecksummedDatabase) -> None:
    """Check every page and every checksum."""
    walk_pages(directory)
    # A search is led by other pages than a scan, and a misled write would leave a key twice.
    for key, _ in database.scan(FIRST_KEY, END_OF_KEYS):
        database.get(key)


def walk_pages(directory: Directory) -> None:
    """Check the file's structure in pure Python, since LMDB answers a broken page with a signal."""
    import lmdb.verify

    try:
        problems = lmdb.verify.verify(str(directory.data), subdir=False)
    except lmdb.verify.VerifyError as error:
        problems = [str(error)]
    if problems:
        raise directory.damaged(problems[0])


def _check_tree_kinds(directory: Directory, page_size: int) -> None:
    """The walk lets any kind pass, but with another LMDB would abort, or keep old values."""
    with directory.data.open("rb") as file:
        headers = file.read(page_size), file.read(page_size)
    for header, (offset, kind) in itertools.product(headers, TREE_KINDS.items()):
        if int.from_bytes(header[offset : offset + 2], sys.byteorder) & KIND_BITS != kind:
            raise directory.damaged("its header has changed")
