"""Hooks for any engine that keeps its cache in blocks. Nothing here imports an engine."""

from kvcompress.connectors.paged.cache import PagedCache
from kvcompress.connectors.paged.hooks import Loaded, PagedStore
from kvcompress.connectors.paged.layer import PagedLayer
from kvcompress.connectors.paged.layouts import LAYOUTS, paged_layer
from kvcompress.connectors.paged.places import Blocks, Slots

__all__ = ["LAYOUTS", "Blocks", "Loaded", "PagedCache", "PagedLayer", "PagedStore", "Slots", "paged_layer"]
