"""The tests that every tier must pass, ours and other packages'. Subclass `TierConformance` in a pytest module."""

import threading
import time
from unittest import SkipTest

from kvcompress.storage.tier import PINNED, Tier, Write

_UNIT = 100_000
_CAPACITY = 10 * _UNIT + _UNIT // 2  # ten values, and some room for a tier's own records
_POSITION = f"{'a' * 12}.{'b' * 16}.{'c' * 40}.256"


def _value(key: str, size: int = _UNIT) -> bytes:
    return (key.encode() + b"\0\xff\r\n" * size)[:size]


def _writes(*keys: str) -> list[Write]:
    return [(key, _value(key)) for key in keys]


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}{number}" for number in range(count)]


def _held(tier: Tier) -> set[str]:
    return {item.key for item in tier.scan()}


class TierConformance:
    """Subclass it with `open(size)`, which gives an empty tier of that bound, and run pytest."""

    def open(self, size: int) -> Tier:
        """An empty tier, bounded at `size` bytes. The subclass supplies this."""
        raise TypeError(f"{type(self).__name__} must define open")

    def _open_bounded(self) -> Tier:
        tier = self.open(_CAPACITY)
        if not tier.evicts:
            raise SkipTest("the tier has no bound and no order of use")
        return tier

    def test_values_come_back_in_the_order_asked(self) -> None:
        tier = self.open(_CAPACITY)
        assert tier.get(["a"]) == [None]
        tier.put([("a", b"x"), ("b.c-d_e", _value("b"))])
        assert tier.get(["b.c-d_e", "absent", "a", "a"]) == [_value("b"), None, b"x", b"x"]
        assert tier.sizes(["b.c-d_e", "absent", "a"]) == [_UNIT, None, 1]

    def test_a_large_value_may_be_a_view(self) -> None:
        tier, large = self.open(_CAPACITY), _value("large", 7 * _UNIT + 1)
        tier.put([("large", memoryview(large)), ("small", memoryview(large)[:9])])
        first = tier.get(["large", "absent", "small"])
        tier.put([("large", memoryview(large[::-1]))])
        assert (tier.get(["large"]), first) == ([large[::-1]], [large, None, large[:9]])

    def test_empty_calls_do_nothing(self) -> None:
        tier = self.open(_CAPACITY)
        tier.delete([])
        assert (tier.get([]), tier.sizes([]), tier.put([]), _held(tier)) == ([], [], 0, set())

    def test_marking_an_absent_key_does_not_create_it(self) -> None:
        tier = self.open(_CAPACITY)
        tier.put([("a", None)])
        assert tier.sizes(["a"]) == [None]

    def test_the_entries_of_one_position_are_independent(self) -> None:
        tier = self.open(_CAPACITY)
        a, b, c, d = (f"{_POSITION}.{rest}" for rest in ("one-0.l0", "one-0.l4", "one-0.s1", "two-0.l0"))
        tier.put(_writes(a, b))
        tier.put([*_writes(c, d), (a, None), (b, b"new")])
        assert tier.get([d, c, b, a]) == [_value(d), _value(c), b"new", _value(a)]
        assert tier.get_into([c, b], [memoryview(bytearray(size)) for size in (9, 3)]) == [_value(c), b"new"]
        tier.delete([a, c])
        assert (tier.sizes([a, b, c, d]), tier.get([a, d])) == ([None, 3, None, _UNIT], [None, _value(d)])
        assert sorted(item[:2] for item in tier.scan()) == [(b, 3), (d, _UNIT)]
        tier.delete([b, d])
        assert _held(tier) == set()

    def test_a_replaced_or_deleted_value_frees_its_room(self) -> None:
        tier = self.open(_CAPACITY)
        tier.put(_writes(*_numbered("k", 10)))
        assert tier.put([("k0", b"small"), ("k1", _value("other"))]) == 0
        tier.delete(["k2", "absent"])
        assert tier.put(_writes("x", "y")) == 0
        assert tier.get(["k0", "k1", "k2"]) == [b"small", _value("other"), None]

    def test_the_least_recently_used_goes_first(self) -> None:
        tier = self._open_bounded()
        for key in _numbered("k", 10):
            tier.put(_writes(key))
        tier.put([("k0", None)])
        tier.get(["k1"])
        assert tier.put(_writes("x", "y")) == 2
        assert _held(tier) == {"k0", *_numbered("k", 10)[3:], "x", "y"}

    def test_a_chain_loses_its_end_first(self) -> None:
        tier, chain = self._open_bounded(), _numbered("k", 14)
        tier.put(_writes(*chain[:7]))
        tier.put([*((key, None) for key in chain[:7]), *_writes(*chain[7:])])
        assert _held(tier) == set(chain[:10])
        tier.put(_writes("x", "y", "z"))
        assert _held(tier) == {*chain[:7], "x", "y", "z"}

    def test_a_value_too_large_evicts_nothing(self) -> None:
        tier = self._open_bounded()
        tier.put(_writes("a"))
        tier.put([("large", _value("large", _CAPACITY + 1))])
        tier.put(_writes(*_numbered(PINNED, 11)))
        assert _held(tier) == {"a"}

    def test_pinned_values_count_but_stay(self) -> None:
        tier, pinned = self._open_bounded(), _numbered(PINNED, 3)
        tier.put(_writes(*pinned))
        for key in _numbered("k", 12):
            tier.put(_writes(key))
        assert _held(tier) == {*pinned, *_numbered("k", 12)[5:]}

    def test_a_scan_gives_sizes_and_last_uses(self) -> None:
        tier, began = self.open(_CAPACITY), time.time()
        tier.put([("a", b"123"), ("b", b"1")])
        tier.put([("b", None)])
        tier.repair()
        first, second = sorted(tier.scan())
        assert (first[:2], second[:2]) == (("a", 3), ("b", 1))
        assert all(began - 60 < item.last_used < time.time() + 60 for item in (first, second))
        assert first.last_used < second.last_used or not tier.evicts

    def test_threads_never_see_a_wrong_value_or_break_the_bound(self) -> None:
        tier, sound = self.open(_CAPACITY), []

        def work(offset: int) -> None:
            for step in range(40):
                key, other = f"k{(step + offset) % 23}", f"k{step * 7 % 23}"
                tier.delete([key]) if step % 9 == offset else tier.put(_writes(key))
                sound.append(tier.get([other])[0] in (None, _value(other)))

        threads = [threading.Thread(target=work, args=(offset,)) for offset in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sound == [True] * 160
        assert 0 < sum(item.size for item in tier.scan()) <= (_CAPACITY if tier.evicts else 23 * _UNIT)
