"""A prompt's images: where they lie among its tokens, what they add to its keys, and how the model is given some."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch

from kvcompress.connectors.transformers.forward import Model, forget_last_image, unwrapped
from kvcompress.core.errors import UnsupportedError
from kvcompress.core.tensors import bytes_of
from kvcompress.storage.keys import FEWEST_PLACEHOLDERS, stand_ins

Tensors = dict[str, torch.Tensor]

# What processors give for images, and what marks their tokens.
_BY_IMAGE = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes", "image_position_ids")
_BY_TOKEN = ("token_type_ids", "mm_token_type_ids")
IMAGE_INPUTS = (*_BY_IMAGE, *_BY_TOKEN)
_MEDIA = ("image", "video", "audio")
_MEDIA_CONFIGS = ("vision_config", "audio_config")
_NOT_SETTINGS = ("text_config", "transformers_version", "architectures", "dtype", "use_cache")


class _Image(NamedTuple):
    """One image or tile; or all of them, where their inputs cannot be told apart. It is computed in one piece."""

    start: int
    stop: int
    inputs: Tensors


class Images(NamedTuple):
    """Of one prompt. Its `keys` are its `[tokens]` ids, with numbers drawn from each image for its placeholders."""

    keys: torch.Tensor
    found: list[_Image]
    ends: list[int]  # after which another prompt may well go on otherwise
    types: Tensors  # [1, tokens]
    positions: torch.Tensor  # [..., 1, tokens]
    shifts: dict[Any, torch.Tensor]  # of later tokens' positions, by the module that keeps each

    @classmethod
    def of(cls, model: Model, ids: torch.Tensor, inputs: Mapping[str, Any]) -> Self | None:
        """None without images. Raises `UnsupportedError` if a cache's keys could not stand for them."""
        if inputs.get("pixel_values") is None:
            return None
        given = {name: inputs[name] for name in IMAGE_INPUTS if inputs.get(name) is not None}
        if not all(isinstance(value, torch.Tensor) for value in given.values()):
            raise UnsupportedError("images that are not tensors")
        is_image = torch.isin(ids, torch.tensor(placeholder_ids(model, "image"), dtype=torch.int64))
        types = {name: given.pop(name).reshape(1, -1)[:, : len(ids)] for name in _BY_TOKEN if name in given}
        if (
            not is_image.any()
            or is_image[-1]
            or not all(marks[0].cpu().bool().equal(is_image) for marks in types.values())
        ):
            raise UnsupportedError("images whose tokens are not known, or end the prompt")
        found, is_tiled = _divided(given, is_image)
        keys, settings = ids.clone(), _settings(model.config.to_dict())
        for start, stop, ours in found:
            places = start + is_image[start:stop].nonzero()[:, 0]
            if len(places) < FEWEST_PLACEHOLDERS:
                raise UnsupportedError(f"images of fewer than {FEWEST_PLACEHOLDERS} tokens")
            marks = {name: tensor[:, start:stop].long() for name, tensor in types.items()}
            keys[places] = torch.from_numpy(stand_ins(_digest(settings, ours | marks), ids[places].numpy()))
        ends = [image.stop for image in (found[-1:] if is_tiled else found)]
        return cls(keys, found, ends, types, *_positions(model, ids, given | types))

    def leave_shifts(self) -> None:
        """As the model's own `generate` does, so that a caller can go on from the cache object."""
        for module, shift in self.shifts.items():
            module.rope_deltas = shift

    def outside(self, position: int) -> int:
        """The position, or else the start of the image that it would cut."""
        return next((start for start, stop, _ in self.found if start < position < stop), position)

    def piece(self, start: int, stop: int) -> tuple[int, Tensors]:
        """Where a piece that should have these positions really stops, and what the model needs beside its ids."""
        inputs: Tensors = {}
        for image in self.found:
            if image.start == start:
                # Masks look a token's type up by its position in the whole prompt.
                stop, inputs = image.stop, image.inputs | {name: t[:, : image.stop] for name, t in self.types.items()}
            elif start < image.start < stop:
                stop = image.start
        return stop, inputs | {"position_ids": self.positions[..., start:stop]}


def placeholder_ids(model: Model, *kinds: str) -> list[int]:
    configs = [model.config, *(getattr(model.config, name, None) for name in _MEDIA_CONFIGS)]
    names = [f"{kind}_token_{ending}" for kind in kinds for ending in ("id", "index")]
    found = (getattr(config, name, None) for config in configs for name in names)
    return [token for token in found if isinstance(token, int)]


def has_placeholders(model: Model, ids: torch.Tensor) -> bool:
    return bool(torch.isin(ids, torch.tensor(placeholder_ids(model, *_MEDIA), dtype=torch.int64)).any())


def hides_placeholders(model: Model) -> bool:
    """Whether it takes media, and its config does not say which ids stand for them."""
    takes_media = any(getattr(model.config, name, None) is not None for name in _MEDIA_CONFIGS)
    return takes_media and not placeholder_ids(model, *_MEDIA)


def _divided(inputs: Tensors, is_image: torch.Tensor) -> tuple[list[_Image], bool]:
    """Each run of placeholders with its own inputs, if there are as many of those; and whether they are tiles."""
    runs = torch.nn.functional.pad(is_image.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    pixels, count = inputs["pixel_values"], len(runs)
    is_tiled = count > 1 and pixels.ndim == 5 and all(t.shape[:2] == (1, count) for t in inputs.values())
    sizes = {"pixel_values": inputs["image_grid_thw"].prod(1).tolist()} if "image_grid_thw" in inputs else {}
    if sizes and sum(sizes["pixel_values"]) != len(pixels):
        sizes = {}
    parts = {name: tensor.split(sizes.get(name, 1), int(is_tiled)) for name, tensor in inputs.items()}
    if any(len(pieces) != count for pieces in parts.values()):
        return [_Image(runs[0][0], runs[-1][1], inputs)], False
    return [_Image(a, b, {name: parts[name][n] for name in parts}) for n, (a, b) in enumerate(runs)], is_tiled


def _settings(config: dict[Any, Any]) -> dict[str, Any]:
    """A model's identity covers only its text's config, and the rest shapes what an image becomes."""
    return {
        str(name): _settings(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _NOT_SETTINGS and not str(name).startswith("_")
    }


def _digest(settings: dict[str, Any], inputs: Tensors) -> bytes:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, tensor in inputs.items():
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(bytes_of(tensor.detach().cpu().contiguous()))
    return digest.digest()


def _positions(model: Model, ids: torch.Tensor, inputs: Tensors) -> tuple[torch.Tensor, dict[Any, torch.Tensor]]:
    """As `generate` counts them. An image's tokens may have several each, and later ones then lag behind."""
    row = ids[None].to(model.device)
    given = {name: tensor.to(model.device) for name, tensor in inputs.items()} | {
        "attention_mask": torch.ones_like(row)
    }
    return unwrapped(model)._prepare_position_ids_for_generation(row, given), forget_last_image(model)
