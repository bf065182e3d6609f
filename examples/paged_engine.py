"""The hooks for any engine, driven as one on PyTorch/XLA would: head-major fp8 blocks, and padded slot mappings."""

import torch

import kvcompress as kvc
from kvcompress.connectors.paged import PagedCache, PagedStore, Slots, paged_layer

LAYERS, HEADS, BLOCKS, BLOCK_SIZE, WIDTH = 4, 2, 64, 16, 32
BUCKET, PADDING = 512, 1_000_000_000  # inputs are padded to a compiled length, with a slot that no block has
SCALES = (0.02, 0.05)


def slot_mapping(table, tokens):
    positions = torch.arange(tokens)
    slots = table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    return torch.nn.functional.pad(slots, (0, BUCKET - tokens), value=PADDING)


# The engine's own memory: for each layer, keys and values. Here it holds noise in place of a prefill's results.
memory = [[torch.randn(HEADS, BLOCKS, BLOCK_SIZE, WIDTH).to(torch.float8_e4m3fn) for _ in "kv"] for _ in range(LAYERS)]
cache = PagedCache([paged_layer("tpu-head-major", pair, scales=SCALES) for pair in memory], kvc.ModelId("toy", "v1"))
prompt, blocks = torch.randint(1000, (300,)), torch.randperm(BLOCKS)

with kvc.Store("memory://") as store:
    hooks = PagedStore(store, cache)

    # After the first request's prefill.
    first = Slots(slot_mapping(blocks[:32], len(prompt)), padding=PADDING)
    hooks.save(prompt, first, 0, len(prompt))
    hooks.flush()

    # When a second request arrives, it gets other blocks, and the engine computes only what is not loaded.
    hit = hooks.lookup(prompt, limit=len(prompt) - 1)
    second = Slots(slot_mapping(blocks[32:], hit), padding=PADDING)
    loaded = hooks.load(prompt, second, 0, hit)

pairs = zip(cache.gather(first, 0, loaded.end).parts(), cache.gather(second, 0, loaded.end).parts(), strict=True)
print(f"Loaded {loaded.end} of {len(prompt)} tokens; equal: {all(a.equal(b) for a, b in pairs)}")
