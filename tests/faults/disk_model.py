"""What a disk may hold after a power cut, given the writes and syncs that a process made.

A change that is not synced may be there or not: a sector at a time in a file, and an operation at
a time in a directory. A failed sync keeps some changes and forgets the others, as Linux does.
"""

import os
import stat

PAGE, SECTOR = 4096, 512


class Node:
    """A file or a directory. Its descriptor keeps its inode's number from being used again."""

    def __init__(self, descriptor, empty):
        self.descriptor, self.durable, self.unsynced = descriptor, empty, []

    def fail_to_sync(self, chance):
        self.durable, self.unsynced = self.after_power_cut(chance), []


class File(Node):
    def __init__(self, descriptor):
        super().__init__(descriptor, b"")

    def write(self, offset, size):
        """The kernel writes whole pages back, whichever of their bytes were written."""
        start, end = offset - offset % PAGE, offset + size + -(offset + size) % PAGE
        self.unsynced.append((start, os.pread(self.descriptor, end - start, start)))

    def sync(self):
        self.durable, self.unsynced = self._with(self.unsynced), []

    def sync_last_write(self):
        """All that O_DSYNC promises."""
        self.durable = self._with(self.unsynced[-1:])
        start = self.unsynced[-1][0]
        self.unsynced = [write for write in self.unsynced if write[0] != start]

    def after_power_cut(self, chance):
        sectors = []
        for start, data in self.unsynced:
            if (share := chance.choice([0, 0.5, 1])) == 1:
                sectors.append((start, data))
            elif share:
                kept = (at for at in range(0, len(data), SECTOR) if chance.random() < share)
                sectors += [(start + at, data[at : at + SECTOR]) for at in kept]
        return self._with(sectors)

    def _with(self, writes):
        content = bytearray(self.durable)
        for start, data in writes:
            content += bytes(max(start - len(content), 0))
            content[start : start + len(data)] = data
        return content


class Folder(Node):
    def __init__(self, descriptor):
        super().__init__(descriptor, {})
        self.entries = {}

    def change_to(self, entries):
        names = sorted(entries.keys() | self.entries.keys())
        if change := {n: entries.get(n) for n in names if entries.get(n) != self.entries.get(n)}:
            self.unsynced.append(change)
        self.entries = entries

    def sync(self):
        if self.unsynced:  # its entries are in one block, which any change has written whole
            self.durable, self.unsynced = self.entries, []

    def after_power_cut(self, chance):
        entries = dict(self.durable)
        for change in self.unsynced:
            if chance.random() < 0.5:
                entries |= change
        return {name: node for name, node in entries.items() if node is not None}


class Disk:
    """Everything under one empty directory."""

    def __init__(self, root):
        self._nodes = {}
        self._root = self._node_at(root)

    def node_of(self, descriptor):
        self.observe()
        status = os.fstat(descriptor)
        return self._nodes.get((status.st_dev, status.st_ino))

    def observe(self, folder=None):
        """Note how the directories have changed. Call it before each operation on them."""
        folder = folder or self._root
        names = sorted(os.listdir(folder.descriptor))
        folder.change_to({name: self._node_at(name, folder.descriptor) for name in names})
        for node in folder.entries.values():
            if isinstance(node, Folder):
                self.observe(node)

    def after_power_cut(self, chance, node=None):
        """One of the trees that could be left: a dict for a directory, and bytes for a file."""
        left = (node or self._root).after_power_cut(chance)
        if isinstance(left, dict):
            return {name: self.after_power_cut(chance, node) for name, node in left.items()}
        return left

    def close(self):
        for node in self._nodes.values():
            os.close(node.descriptor)

    def _node_at(self, name, within=None):
        status = os.stat(name, dir_fd=within)
        if (key := (status.st_dev, status.st_ino)) not in self._nodes:
            kind = Folder if stat.S_ISDIR(status.st_mode) else File
            self._nodes[key] = kind(os.open(name, os.O_RDONLY, dir_fd=within))
        return self._nodes[key]
