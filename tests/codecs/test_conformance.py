"""Every codec under one suite."""

from functools import cache

import msgspec
import pytest
from support.caches import noise_profile

from kvcompress.codecs.conformance import CodecConformance
from kvcompress.codecs.registry import _CODECS
from kvcompress.codecs.transform.profile import Profile
from kvcompress.core.layout import Layout

# Each tolerance is a little above what theory gives for Gaussian noise, or for the worst case in the suite.
TOLERANCES = {
    "none": 0,
    "lossless": 0,
    "zstd": 0,
    "fp8": 0.035,
    "fp8:e5m2": 0.07,
    "int8": 0.008,
    "int4": 0.12,
    "kivi": 0.1,
    "kivi:bits=2": 0.5,
    "kivi:bits=7,group=10,window=33": 0.012,
    "turboquant": 0.12,
    "turboquant:bits=1": 0.65,
    "turboquant:bits=8,seed=5": 0.01,
    "cachegen": 0.065,
    "cachegen:small,tp=2": 0.12,
    "transform:step=0.1": 0.05,
}


@cache
def profile_of(shape):
    return noise_profile(msgspec.json.decode(shape, type=Layout))


def profile_for(self, cache):
    shape = cache.layout.select(start=cache.layout.start, end=cache.layout.start)
    return profile_of(msgspec.json.encode(shape)) if self.spec.startswith("transform") else None


for spec, tolerance in TOLERANCES.items():
    members = {"spec": spec, "tolerance": tolerance, "profile_for": profile_for}
    globals()[f"Test_{spec}"] = type(f"Test_{spec}", (CodecConformance,), members)


def test_no_codec_is_left_out():
    assert {spec.partition(":")[0] for spec in TOLERANCES} == set(_CODECS.names())


def test_a_codec_with_a_profile_fails_the_suite_if_it_takes_a_shard_for_the_whole(monkeypatch):
    suite = globals()["Test_transform:step=0.1"]()
    monkeypatch.setattr(Profile, "groups_in", lambda profile, _: list(range(len(profile.groups))))
    with pytest.raises(KeyError):
        suite.test_a_lone_shard_comes_back()
