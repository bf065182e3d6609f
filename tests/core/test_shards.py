import pytest
import torch
from support.caches import assert_identical, correlated_cache, random_floats

import kvcompress as kvc


def mixed_cache():
    def layer(heads, **more):
        return kvc.Layer({"key": random_floats((heads, 9, 5), torch.half, heads)}, **more)

    state = {"ssm": random_floats((3, 4), torch.float32)}
    return kvc.KVCache([layer(4), layer(1), kvc.Layer(), layer(2, states=state), kvc.Layer(states=state)], range(9))


@pytest.mark.parametrize("stages", [1, 2, 5])
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_shards_join_to_the_whole_in_any_order(ranks, stages):
    cache = mixed_cache()
    shards = [
        kvc.shard(cache, rank, ranks, stage=stage, stages=stages) for rank in range(ranks) for stage in range(stages)
    ]
    assert_identical(kvc.join(shards[::-1]), cache)


def test_with_more_ranks_than_heads_neighbours_share_one():
    cache = correlated_cache(5)
    for rank, head in enumerate([0, 0, 1, 1]):
        assert kvc.shard(cache, rank, 4).layers[3].tensors["key"].equal(cache.layers[3].tensors["key"][head : head + 1])
    with pytest.raises(kvc.MismatchError, match="2 heads cannot be divided among 3 ranks"):
        kvc.shard(cache, 0, 3)


def test_a_faulty_set_is_named():
    first, second = (kvc.shard(correlated_cache(5), rank, 2) for rank in range(2))
    altered = first.copy()
    altered.layers[2].tensors["key"][0, 0, 0] += 1
    for shards, message in (
        ([first], "missing: none of shard 0 holds heads 1 of layers 0-3"),
        ([first, second.select(layers=[0, 1])], "holds heads 1 of layers 2-3"),
        ([first, second, second], "doubled.*shard 1 and shard 2"),
        ([first, kvc.shard(correlated_cache(5, seed=1), 1, 2)], "shard 1 is from another prompt than shard 0"),
        ([first, second.to_dtype(torch.half)], "shard 1 differs .* in layer 0"),
        ([first, altered, second, second], "shard 0 and shard 1 hold the same heads with different values"),
    ):
        with pytest.raises(kvc.KVCompressError, match=message):
            kvc.join(shards)
