"""The tests that every codec must pass, ours and other packages'. Subclass `CodecConformance` in a pytest module."""

import random
from contextlib import suppress
from typing import ClassVar

import torch
from msgspec.structs import replace

from kvcompress.codecs.base import Codec
from kvcompress.codecs.compression import compress, decompress
from kvcompress.codecs.frames import plan_frames
from kvcompress.codecs.registry import codec_for
from kvcompress.codecs.transform.profile import Profile
from kvcompress.core.cache import KVCache, Layer
from kvcompress.core.dtypes import FLOAT_TYPES, torch_dtype
from kvcompress.core.errors import FormatError, InputError, MismatchError
from kvcompress.core.shards import shard
from kvcompress.core.tensors import bytes_of, is_finite

# Either side of the sinks, of usual groups, and of a frame.
_LENGTHS = (0, 1, 2, 3, 4, 5, 31, 32, 33, 255, 256, 257, 600)
_SHAPES = {
    "unequal widths": (2, {"key": 24, "value": 10}),
    "a latent beside a rotary key": (1, {"key": 40, "value": 8}),
    "one latent": (1, {"latent": 33}),
}


class CodecConformance:
    """Subclass it with `spec` and `tolerance`, and run pytest. Override `profile_for` if the codec needs a profile."""

    spec: ClassVar[str]
    # The most error that the codec may leave in noise, as a share of the values' root mean square. 0 is bit-exact.
    tolerance: ClassVar[float] = 0.0

    def profile_for(self, cache: KVCache) -> Profile | None:
        """A subclass whose codec needs a profile gives one for caches of this shape."""
        return None

    def test_every_length_comes_back(self) -> None:
        for tokens in _LENGTHS:
            for start in (0, 250):
                self._check(_noise(tokens, start=start))

    def test_every_dtype_comes_back(self) -> None:
        for name in FLOAT_TYPES:
            self._check(_noise(40, dtype=torch_dtype(name)))

    def test_latents_and_unequal_widths_come_back(self) -> None:
        for heads, widths in _SHAPES.values():
            self._check(_noise(70, heads=heads, widths=widths))

    def test_windows_empty_layers_and_state_come_back(self) -> None:
        full, short = _noise(300).layers[0], _noise(23).layers[1]
        state = {"ssm": torch.linspace(-1, 1, 15).view(3, 5)}
        layers = [Layer(full.tensors, state), Layer(short.tensors, window=24), Layer()]
        assert self._check(KVCache(layers, range(300))).layers[0].states["ssm"].equal(state["ssm"])

    def test_a_lone_shard_comes_back(self) -> None:
        """A profile is of the whole cache, so a codec that has one may instead raise `MismatchError`."""
        whole = _noise(70)
        part = shard(whole, 1, 2, stage=1, stages=2)
        try:
            codec = codec_for(part.layout, self.spec, self.profile_for(whole))
            data = compress(part, codec)
        except MismatchError:
            assert self._codec(whole).needs_profile
        else:
            self._compare(decompress(data, profile=codec.profile), part)

    def test_zeros_give_no_nan(self) -> None:
        cache = _noise(70)
        for tensor in cache.parts():
            tensor[:, [0, 9]] = tensor[0, 32:] = tensor[..., 3] = 0
        self._check(cache)
        for tensor in cache.parts():
            tensor.zero_()
        assert all(tensor.square().mean().sqrt() <= self.tolerance for tensor in self._round_trip(cache).parts())

    def test_extreme_values_stay_finite(self) -> None:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            cache, limits = _noise(40, dtype=dtype), torch.finfo(dtype)
            for tensor in cache.parts():
                tensor[0, 7], tensor[0, 8], tensor[1, 9, 0] = limits.max, limits.min, limits.smallest_normal
            restored = self._round_trip(cache)
            assert all(is_finite(t) and t[0, 7].median() > 0 > t[0, 8].median() for t in restored.parts())

    def test_nan_is_kept_or_refused(self) -> None:
        cache = _noise(300)
        cache.layers[1].tensors["key"][1, 20, 3] = torch.nan
        try:
            assert self._round_trip(cache).layers[1].tensors["key"][1, 20, 3].isnan()
        except InputError as error:
            assert self._codec(cache).lossy and "layer 1" in str(error)

    def test_strided_input_is_left_unchanged_and_coded_alike(self) -> None:
        cache = _noise(40)
        layers = [Layer({n: t.mT.contiguous().mT for n, t in layer.tensors.items()}) for layer in cache.layers.values()]
        strided = KVCache(layers, cache.token_ids)
        assert compress(strided, self._codec(cache)) == compress(cache, self._codec(cache))
        assert all(a.equal(b) for a, b in zip(strided.parts(), _noise(40).parts(), strict=True))

    def test_its_spelling_names_it_again(self) -> None:
        codec = self._codec(_noise(0))
        assert codec_for(_noise(0).layout, codec.spec, codec.profile).spec == codec.spec

    def test_a_part_decodes_as_it_does_in_the_whole(self) -> None:
        codec, block = self._first_frame()
        payload, part, cpu = memoryview(codec.encode(block)), shard(block, 1, 2).layout, torch.device("cpu")
        found, whole = KVCache.empty(part), codec.decode(payload, block.layout, cpu)
        codec.decode_into(payload, block.layout, found)
        torch.testing.assert_close(list(found.parts()), list(whole.read(part).parts()), atol=1e-4, rtol=1e-4)

    def test_a_garbled_payload_is_refused_or_decodes_to_the_right_shape(self) -> None:
        (codec, block), rng = self._first_frame(), random.Random(0)
        payload = codec.encode(block)
        for wrong_length in (b"", payload[:1], payload[: len(payload) // 2], payload[:-1], payload + b"\0"):
            try:
                codec.decode(memoryview(wrong_length), block.layout, torch.device("cpu"))
            except FormatError:
                continue
            raise AssertionError(f"{len(wrong_length)} of {len(payload)} bytes were taken for a payload")
        for _ in range(60):
            garbled = bytearray(payload)
            garbled[int(len(payload) * rng.random() ** 3)] = rng.randrange(256)  # side data comes first
            with suppress(FormatError):
                assert codec.decode(memoryview(garbled), block.layout, torch.device("cpu")).layout == block.layout

    def _codec(self, cache: KVCache) -> Codec:
        return codec_for(cache.layout, self.spec, self.profile_for(cache))

    def _first_frame(self) -> tuple[Codec, KVCache]:
        cache = _noise(256)
        return self._codec(cache), cache.read(plan_frames(cache.layout, self._codec(cache))[0])

    def _round_trip(self, cache: KVCache) -> KVCache:
        codec = self._codec(cache)
        return decompress(compress(cache, codec), profile=codec.profile)

    def _check(self, cache: KVCache) -> KVCache:
        restored = self._round_trip(cache)
        self._compare(restored, cache)
        return restored

    def _compare(self, restored: KVCache, cache: KVCache) -> None:
        assert restored.layout == replace(cache.layout, lossy=self.tolerance > 0)
        for found, given in zip(restored.parts(), cache.parts(), strict=True):
            assert is_finite(found) and (self.tolerance or bytes_of(found) == bytes_of(given))
        found, given = (torch.cat([part.double().flatten() for part in each.parts()]) for each in (restored, cache))
        rounding = torch.finfo(next(cache.parts()).dtype).eps / 2
        assert (found - given).norm() <= (self.tolerance + rounding) * given.norm()


def _noise(
    tokens: int,
    start: int = 0,
    dtype: torch.dtype = torch.float32,
    heads: int = 2,
    widths: dict[str, int] | None = None,
) -> KVCache:
    generator, named = torch.Generator().manual_seed(tokens), widths or {"key": 32, "value": 32}

    def layer() -> Layer:
        return Layer({n: torch.randn(heads, tokens, w, generator=generator).to(dtype) for n, w in named.items()})

    return KVCache([layer(), layer()], range(tokens), start=start)
