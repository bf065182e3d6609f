"""Reads values from one server's socket straight into their buffers. The client's parser would copy each twice more."""

import re
from collections.abc import Sequence
from io import BufferedReader
from typing import Any

from kvcompress.core.memory import Value, read_value

_BUFFER_BYTES = 2**17
_LENGTH = re.compile(rb"\$(-1|[0-9]{1,10})\r\n")
_LONGEST_LINE = 16


class _OtherReply(Exception):
    pass


def get_values(client: Any, keys: Sequence[str]) -> list[Value | None] | None:
    """One round trip. None if a reply is anything but a value or nil, which is left for the client to make sense of."""
    connection, values = client.connection_pool.get_connection(), None
    try:
        connection.send_packed_command(connection.pack_commands([("GET", key) for key in keys]))
        with connection._sock.makefile("rb", _BUFFER_BYTES) as replies:
            values = [_next_value(replies) for _ in keys]
    except _OtherReply:
        pass
    finally:
        if values is None:  # or the next call would get the unread replies
            connection.disconnect()
        client.connection_pool.release(connection)
    return values


def _next_value(replies: BufferedReader) -> Value | None:
    if not (length := _LENGTH.fullmatch(replies.readline(_LONGEST_LINE))):
        raise _OtherReply
    if (size := int(length[1])) < 0:
        return None
    value = read_value(replies, size)
    if len(value) < size or replies.read(2) != b"\r\n":
        raise _OtherReply
    return value
