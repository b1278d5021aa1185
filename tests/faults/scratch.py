"""A folder for the sweeps that make hundreds of stores, none of which need reach a disk."""

import os
import tempfile

IN_MEMORY = "/dev/shm"


def scratch_folder(prefix):
    parent = IN_MEMORY if os.access(IN_MEMORY, os.W_OK) else None
    return tempfile.TemporaryDirectory(prefix=prefix, dir=parent)
