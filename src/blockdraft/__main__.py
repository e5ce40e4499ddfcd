"""The entry point. It imports late, so that Ctrl-C is quiet from the first moment."""

import io
import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")  # Most on Windows would get it.
    _set_encodings()
    try:
        from blockdraft.cli import run
        from blockdraft.system import stay_at_full_speed

        stay_at_full_speed()
        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)


def _set_encodings() -> None:
    """Windows would give pipes and files its region's code page, which lacks most letters."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        is_utf_8 = sys.platform == "win32" or sys.stdin.encoding == "utf-8"
        # PowerShell and Notepad may begin with a byte order mark.
        sys.stdin.reconfigure(encoding="utf-8-sig" if is_utf_8 else None, errors="surrogateescape")
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            encoding = "utf-8" if sys.platform == "win32" else None
            stream.reconfigure(encoding=encoding, errors=errors, newline="\n")


if __name__ == "__main__":
    main()
