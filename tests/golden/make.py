"""Writes the golden files of a new format version: `PYTHONPATH=tests python tests/golden/make.py FOLDER`.

A released version's files are never made again.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from support.caches import BASELINES, correlated_cache, odd_cache, synthetic_profile

import kvcompress as kvc

folder = Path(sys.argv[1])
folder.mkdir()

exact = odd_cache(300)
exact.layers[0].tensors["key"][1, 7, :3] = torch.tensor([0, torch.nan, -torch.inf])
kvc.save_dump(exact, folder / "exact.safetensors")
for codec in ("none", "lossless"):
    kvc.save(exact, folder / f"{codec}.kvc", codec)

profile, cache = synthetic_profile(), correlated_cache(70, torch.float32)
cache.layers[1].tensors["value"][0, 30] *= 15  # escapes
for tensor in cache.parts():
    tensor[:, 40:45] = tensor[:, 30:31]  # links
profile.save(folder / "profile.safetensors")
kvc.save(cache, folder / "transform.kvc", "transform:step=0.05", profile=profile, frame_tokens=50)
kvc.save_dump(kvc.load(folder / "transform.kvc", profile=profile), folder / "transform.safetensors")

for name, spec in BASELINES.items():
    kvc.save(correlated_cache(12), folder / f"{name}.kvc", spec)
    kvc.save_dump(kvc.load(folder / f"{name}.kvc"), folder / f"{name}.safetensors")

cache = correlated_cache(260)
kvc.save_dump(cache, folder / "stored.safetensors")
for codec, salt in (("lossless", None), ("transform:step=0.05", "a tenant")):
    with kvc.Store(folder / "store", codec, profile=profile) as store:
        namespace = replace(kvc.Namespace.of(cache.layout), salt=salt)
        store.put(cache.select(end=257), namespace)
        store.put(cache, namespace)  # extends the short entry by a frame
(folder / "store" / "kvcompress" / "lock").unlink(missing_ok=True)
