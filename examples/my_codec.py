"""An idea, tried with no byte format: round each channel to a share of its own spread, and entropy-code that.

kvcompress sweep dump.safetensors --codec examples/my_codec.py:per_channel --codec int4
kvcompress eval --model M --data squad.json --codec examples/my_codec.py:per_channel -o out
"""

import numpy as np

from kvcompress import KVCache
from kvcompress.research import EntropyCoder, Runs, frequencies_from, zigzag

STEP = 0.5  # in standard deviations


def per_channel(cache: KVCache) -> tuple[KVCache, int]:
    """The cache is a copy, so it may be changed in place."""
    bits = 0
    for layer in cache.layers.values():
        for tensor in layer.tensors.values():  # [heads, tokens, width]
            mean = tensor.float().mean(1, keepdim=True).half()
            step = (STEP * tensor.float().std(1, correction=0, keepdim=True)).clamp_min(1e-4).half()
            symbols = ((tensor.float() - mean) / step).round().int()
            tensor.copy_(symbols * step.float() + mean)

            values = symbols.flatten().numpy()
            table = frequencies_from([np.bincount(zigzag(values).clip(max=31))])
            stream = EntropyCoder(table).encode(values, Runs.of([0], len(values)))
            bits += 8 * (len(stream) + table.nbytes + mean.nbytes + step.nbytes)
    return cache, bits
