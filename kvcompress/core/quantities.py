"""Sizes and durations as people write them."""

import re

from kvcompress.core.errors import UsageError

_QUANTITY = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([a-z]*)\s*")
_BYTES = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgtp", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
# Larger numbers are typing mistakes, and Redis's scripts would lose their precision.
_LARGEST = 2**53


def parse_size(given: str | int) -> int:
    """Bytes. `4GB` is 4,000,000,000, and `4GiB` is 4 * 2**30."""
    match = _QUANTITY.fullmatch(str(given).lower())
    if not match or match[2] not in _BYTES or not 1 <= (size := float(match[1]) * _BYTES[match[2]]) < _LARGEST:
        raise UsageError(f"{given!r} is not a size; write it like 500MB, 4GB or 4GiB")
    return round(size)


def parse_duration(given: str | float) -> float:
    """Seconds, from a number of them or from text like `250ms`, `30m` or `7d`."""
    match = _QUANTITY.fullmatch(str(given).lower())
    if not match or match[2] not in _SECONDS or not 0.001 <= (seconds := float(match[1]) * _SECONDS[match[2]]) < 1e9:
        raise UsageError(f"{given!r} is not a duration; write it like 250ms, 30s, 12h or 7d")
    return seconds


def parse_speed(given: str) -> float:
    """Bytes a second, from text like `500MB/s`, `10Gbit/s` or `10Gbps`. `Gb/s` could mean either."""
    match = re.fullmatch(r"\s*(.*?)(bit/s|bps|B/s)\s*", given)
    try:
        return parse_size(match[1] if match else "") / (1 if match and match[2] == "B/s" else 8)
    except UsageError:
        raise UsageError(f"{given!r} is not a speed; write it like 500MB/s or 10Gbit/s") from None
