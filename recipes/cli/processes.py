"""What the commands that start other processes share."""

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import Any


def split_at_dashes(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """A command's own arguments, and those after `--`."""
    at = argv.index("--") if "--" in argv else len(argv)
    return list(argv[:at]), list(argv[at + 1 :])


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def usable_cores() -> list[int]:
    """This is empty on a system that cannot pin a process to some cores."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def part_of(items: Sequence[Any], index: int, count: int) -> Sequence[Any]:
    """Divides `items` into `count` parts, and returns one. No part is empty."""
    return items[index * len(items) // count : (index + 1) * len(items) // count] or [items[index % len(items)]]
