"""What the names that other programs give to a cache's tensors say."""

import re
from typing import NamedTuple

from kvcompress.core.errors import InputError

ROLES = ("key", "value")
ID_NAMES = ("token_ids", "input_ids", "tokens", "ids")
MASK_NAME = "attention_mask"

_ROLE_WORDS = {"k": "key", "key": "key", "keys": "key", "v": "value", "value": "value", "values": "value"}
# Any other word may change the meaning, as in `k_scale` or `cross_attn.key`.
_NEUTRAL_WORD = re.compile(
    r"past|presents?|p?kv|(kv)?caches?|l|h|layers?|blocks?|model|transformer|decoder|self|attn|attention|states|data"
)


class Slot(NamedTuple):
    """What is None is an axis of the tensor instead."""

    layer: int | None
    role: str | None


def slot_of(name: str) -> Slot:
    """`past_key_values.3.key`, `k_3`, `key_cache.3` and, from a tuple of pairs, `3.0` all name layer 3's key."""
    if name == "arr_0":  # NumPy's name for an array that was given none
        return Slot(None, None)
    if re.fullmatch("arr_[0-9]+", name):
        raise InputError(
            "its arrays have no names, so their order is unknown; save as in np.savez(path, k_0=key, v_0=value)"
        )
    words = re.findall(r"[0-9]{1,9}|[^\W\d_]+|[^\s._/:\[\]-]", re.sub(r"keys?_?values?", "kv", name.lower()))
    numbers = [int(word) for word in words if word.isascii() and word.isdigit()]
    roles = [_ROLE_WORDS[word] for word in words if word in _ROLE_WORDS]
    neutral = sum(bool(_NEUTRAL_WORD.fullmatch(word)) for word in words)
    if len(numbers) + len(roles) + neutral == len(words):
        if len(numbers) == 2 and not roles and numbers[1] < len(ROLES):
            return Slot(numbers[0], ROLES[numbers[1]])
        if len(numbers) <= 1 and len(roles) <= 1:
            return Slot(numbers[0] if numbers else None, roles[0] if roles else None)
    raise InputError(
        f"the tensor {name!r} is not one of a cache's keys, values and token ids, and would be lost; save the "
        "cache without it, under names such as layers.N.key, layers.N.value and token_ids"
    )
