"""Process-wide settings that make training faster on a CPU. `import kzoo` makes none of them."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process() -> None:
    """Call this once, before the first step. The recipes do.

    It stops glibc from handing large buffers back to the kernel after each step, only to fault them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
