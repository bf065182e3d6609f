"""`lossless`: signs and exponents are entropy-coded channel by channel, and mantissas are packed as they are."""

import numpy as np

from kvcompress.codecs import _native
from kvcompress.codecs.base import DirectCodec
from kvcompress.codecs.entropy import Buffer
from kvcompress.codecs.kernels import active_kernel
from kvcompress.codecs.payload import PayloadReader, deflate, inflate, pack_tables, read_tables, section
from kvcompress.codecs.raw import RawCodec, heads_of, whole_on_host
from kvcompress.core.cache import KVCache
from kvcompress.core.dtypes import FLOAT_TYPES
from kvcompress.core.errors import FormatError
from kvcompress.core.layout import Layout

_RAW, _CODED = 0, 1


class LosslessCodec(DirectCodec):
    name = "lossless"

    def encode_pieces(self, block: KVCache) -> list[Buffer]:
        side, frequencies, stream, rest = _native.encode_floats(active_kernel(), heads_of(block), _mantissa_bits(block))
        opening = [bytes([_CODED]), *section(deflate(side)), *pack_tables(np.frombuffer(frequencies, np.uint16))]
        pieces: list[Buffer] = [b"".join(opening), *section(stream), rest.data]
        if sum(map(len, pieces)) > block.nbytes:  # a few tokens do not pay for the side data
            return [bytes([_RAW]), *RawCodec().encode_pieces(block)]
        return pieces

    def decode_into(self, payload: memoryview, layout: Layout, target: KVCache) -> None:
        reader = PayloadReader(payload)
        (kind,) = reader.take(1)
        if kind == _RAW:
            return RawCodec().decode_into(reader.rest(), layout, target)
        if kind != _CODED:
            raise FormatError(f"its payload is of the unknown kind {kind}")
        with whole_on_host(layout, target) as block:
            heads = heads_of(block)
            side = inflate(reader.section(), 2 * sum(len(words) * words.shape[2] for words in heads))
            coded = side, read_tables(reader, _native.FLOAT_CLASSES), reader.section(), reader.rest()
            try:
                _native.decode_floats(active_kernel(), *coded, _mantissa_bits(block), heads)
            except _native.DamagedStream as error:
                raise FormatError(str(error)) from None


def _mantissa_bits(block: KVCache) -> list[int]:
    return [FLOAT_TYPES[part.dtype].mantissa_bits for layer in block.layout.layers.values() for part in layer.parts]
