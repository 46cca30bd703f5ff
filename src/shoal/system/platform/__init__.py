"""The calls that differ between operating systems. Outside this folder, only the doctor reads
Linux's own files, and `schedulers` under Slurm.

`linux` and `posix` have the same functions, and `linux` documents them. `posix` serves macOS, and
also Linux if the package was built with SHOAL_PLATFORM=posix. Such a build installs the module
`shoal._posix_build`, so this folder and `csrc/platform/` always make the same choice.
"""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

NAME = "linux" if sys.platform == "linux" and not find_spec("shoal._posix_build") else "posix"

if sys.platform == "linux" and (TYPE_CHECKING or NAME == "linux"):  # Mypy follows `sys.platform`.
    from shoal.system.platform.linux import *  # noqa: F403
else:
    from shoal.system.platform.posix import *  # noqa: F403
