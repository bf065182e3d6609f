"""Chooses the frames of a batch that the device codes, and cuts them into slices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kvcompress.codecs.entropy import Buffer
from kvcompress.codecs.frame_header import Frame, Representation
from kvcompress.codecs.on_device import DeviceCoder, Pending
from kvcompress.codecs.transform.codec import TransformCodec
from kvcompress.codecs.transform.device.resident import Product, Resident
from kvcompress.codecs.transform.device.slices import Encoded, Slice, decoding_scratch, encoding_scratch
from kvcompress.codecs.transform.matrices import kept_at_least
from kvcompress.codecs.transform.plan import MOST_DROPPED, Plan, plan_for
from kvcompress.codecs.transform.quantiser import Quantised
from kvcompress.codecs.transform.rows import sink_count
from kvcompress.codecs.transform.side import FRAME_TOKENS, TOKEN, Side, band_starts, frame_shape, read_sides
from kvcompress.codecs.transform.tables import size_of
from kvcompress.core.errors import FormatError, MismatchError
from kvcompress.core.layout import Layout
from kvcompress.core.shards import whole_layout
from kvcompress.core.view import MemoryView
from kvcompress.kernels.triton.pages import Pages
from kvcompress.runtime.device import NoRoom, Workspace

# In steps: the root mean square of a row's coefficients, beyond which float16's rounding would show beside the step's.
_LARGEST_DEVIATION = 32


class _Kind(NamedTuple):
    group: int
    shape: tuple[int, int, int]


class _Chunk(NamedTuple):
    number: int
    layout: Layout
    plan: Plan
    product: Product


class TransformCoder(DeviceCoder):
    def __init__(self, codec: TransformCodec, view: MemoryView, workspace: Workspace) -> None:
        super().__init__(view, workspace)
        self._codec, self._profile, self._pages = codec, codec.profile, Pages(view, self.device)
        self._resident = Resident(self._profile, workspace, view.layout, self._pages)
        self._kinds: dict[object, _Kind | None] = view.memory.memo.setdefault(("kinds", self._profile.id), {})

    def blank_frames(self) -> list[Frame]:
        frames, ours = [], whole_layout(self.view.layout)
        for group, _ in self._profile.columns(ours):
            whole = self._profile.group_shapes[group].layers
            layers = {index: replace(ours.layers.get(index, whole[index]), tokens=ours.tokens) for index in whole}
            layout = replace(ours, layers=layers)
            plan, (tokens, _, sink_bytes) = self._codec.plan(group, layout), frame_shape(layout)
            records = np.zeros(tokens, TOKEN)
            shifts = np.zeros(1, np.int8), np.zeros(len(band_starts(plan.kept)), np.int8)
            side = Side(plan.step, plan.kept, plan.per_stream, bytes(sink_bytes), *shifts, records)
            payload = self._codec.write_integers(Quantised(side, np.zeros(tokens * plan.kept, np.int32)), group)
            frames.append(Frame(Representation(self._codec.spec), layout, memoryview(b"".join(payload)), 0))
        return frames

    def decode(self, frames: Sequence[Frame]) -> Iterator[Pending[None]]:
        kinds = ((n, self._kind_of(f.layout)) for n, f in enumerate(frames) if self.view.touches(f.layout))
        known = [(number, kind) for number, kind in kinds if kind]
        if not known:
            return
        sides, tokens, faults = read_sides([frames[n].payload for n, _ in known], [kind.shape for _, kind in known])

        @cache
        def product_for(group: int, kept: int, step: int) -> Product | None:
            if not self._codec.accepts(step):
                return None
            kept = kept_at_least(kept, len(self._profile.spreads(group)))
            return self._within_means(group, step, partial(self._resident.synthesis, group, kept))

        keys = zip((kind.group for _, kind in known), sides["kept"].tolist(), sides["step"].tolist(), strict=True)
        ordered = sorted((key, place) for place, key in enumerate(keys) if not faults[place])
        chosen = [(place, product) for key, place in ordered if (product := product_for(*key))]
        if not chosen:
            return
        kept, columns = np.max([product.weights.shape for product in {product for _, product in chosen}], 0).tolist()
        largest = max(len(frames[known[place][0]].payload) for place, _ in chosen)
        for ours in self.slices(chosen, decoding_scratch(kept, columns, largest)):
            places = [place for place, _ in ours]
            numbers = [known[place][0] for place in places]
            work = self._slice([frames[number].layout for number in numbers], [product for _, product in ours])
            found = work.decode([frames[number].payload for number in numbers], sides[places], tokens[places])
            yield partial(self.without_faults, numbers, found)

    def encode(self, chunks: Sequence[Layout]) -> Iterator[Pending[list[Buffer]]]:
        return self._encode([(n, chunk) for n, chunk in enumerate(chunks) if self.holds(chunk)], keeps_all=False)

    def _encode(self, numbered: list[tuple[int, Layout]], keeps_all: bool) -> Iterator[Pending[list[Buffer]]]:
        by_group: dict[int, list[tuple[int, Layout]]] = {}
        for number, layout in numbered:
            if kind := self._kind_of(layout):
                by_group.setdefault(kind.group, []).append((number, layout))
        chosen: list[_Chunk] = []
        for group, ours in by_group.items():
            plan = self._codec.plan(group, ours[0][1])
            if keeps_all:
                plan = plan._replace(kept=len(self._profile.spreads(group)))
            product = self._within_means(
                group, plan.step, partial(self._resident.analysis, group, plan.kept, plan.step)
            )
            if product:
                chosen += [_Chunk(number, layout, plan, product) for number, layout in ours]
        if not chosen:
            return
        kept, columns = np.max([product.weights.shape for product in {chunk.product for chunk in chosen}], 0).tolist()
        end = self.view.cache_end
        for chunks in self.slices(chosen, encoding_scratch(kept, columns)):
            work = self._slice([chunk.layout for chunk in chunks], [chunk.product for chunk in chunks])
            yield partial(self._payloads, chunks, work.encode([chunk.plan for chunk in chunks], end), keeps_all)

    def _payloads(
        self, chunks: Sequence[_Chunk], found: Encoded, keeps_all: bool
    ) -> Iterator[tuple[int, list[Buffer]]]:
        """Unusual frames are encoded again with every component, which costs a second wait."""
        unusual = []
        for place, (number, layout, plan, _) in enumerate(chunks):
            if not keeps_all and found.dropped[place] > MOST_DROPPED:
                unusual.append((number, layout))
            elif payload := found.payload(place, layout, plan):
                yield number, payload
        if unusual:
            yield from self.wait(self._encode(unusual, keeps_all=True)).items()

    def _slice(self, layouts: list[Layout], products: list[Product]) -> Slice:
        return Slice(layouts, products, self.view.layout, self._pages, self._resident.constants())

    def _kind_of(self, layout: Layout) -> _Kind | None:
        """None for a frame that the kernels cannot take. The host then says why, if it cannot either."""
        key = layout.kind, layout.num_layers, sink_count(layout)
        if key not in self._kinds:
            self._kinds[key] = None
            if 0 < layout.tokens <= FRAME_TOKENS and self.fits(layout) and layout.shared_with(self.view.layout).layers:
                with suppress(FormatError, MismatchError):
                    self._kinds[key] = _Kind(self._profile.group_of(layout), frame_shape(layout))
        return self._kinds[key]

    def _within_means(self, group: int, step: int, product: Callable[[], Product]) -> Product | None:
        if plan_for(self._profile, group, step).deviation > _LARGEST_DEVIATION:
            self.workspace.note_fallback(ValueError(f"the step {size_of(step):.3g} is too fine for 16-bit matmuls"))
            return None
        try:
            return product()
        except NoRoom as error:
            self.workspace.note_fallback(error)
            return None
