"""What framing needs of sockets. It is apart so that a worker need not import `socket`."""

import socket

from perdure._os.framing import SIZE_ONLY

NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # the host may not be ignoring that signal


def receive_frame(blocking: socket.socket) -> bytes:
    """The body of one frame. Not a byte beyond it is read."""
    [size] = SIZE_ONLY.unpack(blocking.recv(SIZE_ONLY.size, socket.MSG_WAITALL))
    return blocking.recv(size, socket.MSG_WAITALL)
