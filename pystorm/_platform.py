"""Importing this refuses a system or a Python that pystorm cannot run on, so its syntax is old."""

import os
import sys

_OLDEST = (3, 11)
# The command prints the message alone, and a program gets an error that it can catch.
_Refusal = SystemExit if os.path.basename(sys.argv[0]).startswith("pystorm") else ImportError

if sys.platform == "win32":
    raise _Refusal("pystorm runs on Linux and macOS. On Windows, use WSL.")
if sys.version_info < _OLDEST:
    raise _Refusal(
        f"pystorm needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}."
    )
