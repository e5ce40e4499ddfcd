"""Keeps Windows' Python away from what Wine 8 lacks. `other-python` has it imported at start-up."""

import _socket
import _winapi
import errno
import os
import sys


def _refuse_link(*arguments: object, **options: object) -> None:
    """As Windows does for most accounts. Wine would report a link, and make none."""
    raise OSError(errno.EINVAL, "A required privilege is not held by the client")


os.symlink = _refuse_link
del _winapi.CopyFile2, _socket.TCP_KEEPCNT, _socket.TCP_KEEPIDLE, _socket.TCP_KEEPINTVL
sys.modules["_wmi"] = None
