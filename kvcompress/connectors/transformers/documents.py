"""Retrieved documents: each is cached once, and then any of them serve a question, in any order."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import msgspec
import torch

from kvcompress.connectors.transformers.caches import JOINED_MARK, keeping_cache, read_layers, to_transformers
from kvcompress.connectors.transformers.extraction import prefill
from kvcompress.connectors.transformers.forward import Model, cache_argument, check_prompt
from kvcompress.connectors.transformers.generation import generate
from kvcompress.connectors.transformers.joining import join_documents, joinable_ropes
from kvcompress.connectors.transformers.joining_settings import Joining
from kvcompress.connectors.transformers.stored import ModelStore
from kvcompress.core.cache import KVCache, TokenIds, as_token_ids
from kvcompress.core.errors import InputError, UsageError
from kvcompress.storage.store import Store

_USUAL = Joining()


class Documents:
    """Prompts that are an `opening`, such as a system message, then some documents, and then a question.

    It is lossy: a document's cache is made behind the opening alone, and only a share of the tokens are computed again
    so that the documents see each other. The store gets each document as the ordinary prefix that it then is, under the
    tenant's `salt`. It never gets a joined cache, or anything that was computed on one.
    """

    def __init__(
        self,
        model: Model,
        store: Store,
        opening: TokenIds,
        *,
        salt: str | None = None,
        recompute: float = _USUAL.recompute,
        by: Literal["question", "drift"] = _USUAL.by,
        shift: bool = _USUAL.shift,
    ) -> None:
        if not isinstance(store, Store):
            raise UsageError(f"store must be an open Store, as from Store(URL), not a {type(store).__name__}")
        try:
            self._how = msgspec.convert({"recompute": recompute, "by": by, "shift": shift}, Joining)
        except msgspec.ValidationError as error:
            raise UsageError(f"recompute is a share from 0 to 1, and by is 'question' or 'drift': {error}") from None
        # Without one, each document's first token would be an attention sink.
        self._opening = _some(opening, "the opening")
        self._model, self._ropes = model, joinable_ropes(model)
        # Made anew for each call, since the model's identity changes with its active adapters.
        self._open = partial(ModelStore, model, store, None, salt)

    def add(self, document: TokenIds) -> KVCache:
        """The cache of the opening and this document. What the store lacks of it is computed and stored."""
        return self._add(self._open(), document)

    @torch.no_grad()
    def _add(self, stored: ModelStore, document: TokenIds) -> KVCache:
        model, ids = self._model, torch.cat([self._opening, _some(document, "a document")])
        check_prompt(model, ids)
        hit = stored.load(ids, len(ids)).cache
        if hit.tokens == len(ids):
            return hit
        past = to_transformers(model, [hit], keeping_cache(model), share=True)
        prefill(model, ids, past, hit.tokens)
        cache = KVCache(read_layers(model, past), ids, lossy=hit.layout.lossy)
        stored.save(cache.select(start=hit.tokens if hit.layout.lossy else 0), ids)
        return cache

    def generate(self, documents: Sequence[TokenIds], question: TokenIds, **options: Any) -> Any:
        """`model.generate` for the opening, these documents and the question, which holds the end of the prompt."""
        if not len(documents):
            raise InputError("there are no documents")
        if options.keys() & {"store", "cache"}:
            raise UsageError("a joined cache is never stored, and takes the place of any other")
        asked = _some(question, "the question")
        ids = torch.cat([self._opening, *(_some(document, "a document") for document in documents), asked])
        check_prompt(self._model, ids, options.get("max_new_tokens") or 0)
        stored = self._open()
        caches = [self._add(stored, document) for document in documents]
        joined = join_documents(self._model, self._ropes, caches, len(self._opening), asked, self._how)
        del caches
        options.setdefault("attention_mask", torch.ones_like(ids))
        output = generate(self._model, ids, joined, **options)
        if (past := getattr(output, cache_argument(self._model), None)) is not None:
            setattr(past, JOINED_MARK, True)
        return output


def _some(token_ids: TokenIds, name: str) -> torch.Tensor:
    if not len(ids := as_token_ids(token_ids)):
        raise InputError(f"{name} has no tokens")
    return ids
