"""From a Redis URL to a client that never retries and never waits long."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from redis import Redis, RedisCluster
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.retry import Retry

from kvcompress.core.errors import UsageError
from kvcompress.storage.urls import TierUrl, parse_flag

_DEFAULT_PORT = 6379


def client_factory(url: TierUrl, timeout: float) -> tuple[Callable[[], Any], str | None]:
    """Checks the URL now. Returns a function that connects, and the password, which messages must never show."""
    password = url.take("password", str) or url.password or os.environ.get("KVCOMPRESS_REDIS_PASSWORD") or None
    settings: dict[str, Any] = {
        "username": url.take("username", str) or url.username,
        "password": password,
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    if url.username and not password:
        raise url.error("it has a user name but no password; a password alone follows a colon, as in //:PASSWORD@host")
    if url.scheme == "unix":
        url.forbid_address()
        if not url.path:
            raise url.error("it needs a socket, as in unix:///run/redis.sock")
        database = url.take("db", _parse_database) or 0
        return lambda: Redis(unix_socket_path=url.path, db=database, **settings), password

    if not url.host or "," in url.host:
        raise url.error(f"it needs one host, as in {url.scheme}://localhost:6379")
    if url.scheme.startswith("rediss"):
        settings |= _tls_settings(url)
    port = _DEFAULT_PORT if url.port is None else url.port
    try:
        database = _parse_database(url.path.strip("/") or "0")
    except UsageError as error:
        raise url.error(str(error)) from None
    if not url.scheme.endswith("+cluster"):
        database = url.take("db", _parse_database) or database
        return lambda: Redis(url.host, port, database, **settings), password
    if database:
        raise url.error("a cluster has only database 0")
    nodes = [(url.host, port), *(url.take("nodes", _parse_nodes) or ())]
    return lambda: RedisCluster(startup_nodes=[ClusterNode(*node) for node in nodes], **settings), password


def _tls_settings(url: TierUrl) -> dict[str, Any]:
    files = {name: url.take(name, _existing_file) for name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")}
    return {"ssl": True, "ssl_check_hostname": url.take("ssl_check_hostname", parse_flag) is not False, **files}


def _existing_file(path: str) -> str:
    if not Path(path).is_file():
        raise UsageError(f"there is no file {path}")
    return path


def _parse_database(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise UsageError(f"{text!r} is not a database number")
    return int(text)


def _parse_nodes(text: str) -> list[tuple[str, int]]:
    matches = [re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", node) for node in text.split(",")]
    if not all(matches):
        raise UsageError("write them like host1:6379,host2:6379")
    return [(match[1], int(match[2])) for match in matches if match]
