"""What the commands that start other processes share."""

import contextlib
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


def share_of(items: Sequence[Any], index: int, count: int) -> Sequence[Any]:
    return items[index * len(items) // count : (index + 1) * len(items) // count] or [items[index % len(items)]]
