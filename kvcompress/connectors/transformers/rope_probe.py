"""Finds a model's RoPE by running it, so that no model needs code of its own."""

import torch

from kvcompress.codecs.transform.rows import Ropes
from kvcompress.connectors.transformers.forward import Model, context_length, evaluating, forward, new_cache
from kvcompress.connectors.transformers.layers import read_layer
from kvcompress.connectors.transformers.ranks import ranks_of
from kvcompress.core.layout import Rope
from kvcompress.core.rope import fit_rope

_TOKENS = 6
_FARTHEST = 16384
# Two fits are one rotation if they differ by less than this angle at the farthest position.
_SAME_ANGLE = 0.05


@torch.no_grad()
def probe_ropes(model: Model) -> Ropes:
    """A lone token attends only to itself, so at position p every layer's key is its key at 0, rotated by p."""
    # Past its length, a model with dynamic scaling would change its frequencies.
    limit = min(context_length(model) or _FARTHEST + 1, _FARTHEST + 1)
    positions = [0, *(4**power for power in range(8) if 4**power < limit)]
    tokens = torch.linspace(0, model.get_input_embeddings().weight.shape[0] - 1, _TOKENS + 2)[1:-1].long()
    past = new_cache(model)
    with evaluating(model):
        ids = tokens.repeat_interleave(len(positions))[:, None]
        forward(model, ids, past, position_ids=torch.tensor(positions).repeat(_TOKENS)[:, None])

    ropes: dict[int, dict[str, Rope]] = {}
    known: list[Rope] = []
    ranks = ranks_of(model)
    for index, layer in enumerate(past.layers):
        for name, tensor in read_layer(layer, index)[0].items():
            seen = torch.cat(ranks.gather(tensor[:, :, 0]), 1)  # [tokens * positions, heads, width]
            rope = fit_rope(seen.unflatten(0, (_TOKENS, -1)).transpose(1, 2).flatten(0, 1), positions)
            if rope is not None:
                rope = next((other for other in known if _alike(rope, other, positions[-1])), rope)
                known.append(rope)
                ropes.setdefault(index, {})[name] = rope
    return ropes


def _alike(first: Rope, second: Rope, position: int) -> bool:
    if (first.interleaved, first.offset, first.end) != (second.interleaved, second.offset, second.end):
        return False
    return all(abs(a - b) * position < _SAME_ANGLE for a, b in zip(first.frequencies, second.frequencies, strict=True))
