"""What a call to `generate` asks for."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationConfig

from kvcompress.connectors.transformers.forward import Model
from kvcompress.connectors.transformers.images import IMAGE_INPUTS, Images, placeholder_ids
from kvcompress.core.cache import TokenIds, as_token_ids
from kvcompress.core.errors import InputError, UnsupportedError, UsageError

# Token ids, or what a tokenizer, a processor or `apply_chat_template` returns.
Inputs = TokenIds | Mapping[str, Any]

# Arguments of `generate` itself that leave the prompt's cache as it is.
_HARMLESS = {
    "attention_mask",
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "synced_gpus",
    "tokenizer",
    "streamer",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
}

# Assisted decoding feeds the whole prompt again on top of any cache that it is given, and is then silently wrong.
_PLAIN_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")


def with_inputs(given: Inputs | None, options: dict[str, Any]) -> tuple[TokenIds | None, dict[str, Any]]:
    """The ids, and the options with whatever else a tokenizer or processor gave."""
    if isinstance(given, str):
        raise InputError("a prompt is given as token ids; leave out tokenize=False, or call the tokenizer on the text")
    if not isinstance(given, Mapping):
        return given, options
    if "input_ids" not in given:
        raise InputError(f"the inputs have no input_ids, only {', '.join(given) or 'nothing'}")
    return given["input_ids"], {name: value for name, value in given.items() if name != "input_ids"} | options


def obstacles(model: Model, options: dict[str, Any]) -> list[str]:
    """What rules a restored cache out: video, embeddings, positions, other ways to decode, and all that is unknown."""
    if options.get("past_key_values") is not None:
        raise UsageError("give `cache` a KVCache instead of passing past_key_values; from_transformers makes one")
    names = unknown_inputs(model, options)
    # These are asked for every token of the prompt.
    names += [name for name in ("output_hidden_states", "output_attentions") if options.get(name)]
    for given in (model.generation_config, options.get("generation_config") or model.generation_config):
        config = copy.copy(given)
        vars(config).update((name, value) for name, value in options.items() if name in vars(given))
        if (mode := config.get_generation_mode().value) not in _PLAIN_MODES or config.token_healing:
            return [*names, "token_healing" if config.token_healing else mode.replace("_", " ")]
    return names


def unknown_inputs(model: Model, options: dict[str, Any]) -> list[str]:
    known = {*_HARMLESS, *vars(GenerationConfig()), *(IMAGE_INPUTS if options.get("pixel_values") is not None else ())}

    def is_plain_text(name: str, value: Any) -> bool:
        # A model without images may add an embedding for each type.
        only_marks_images = name != "token_type_ids" or bool(placeholder_ids(model, "image"))
        return name.endswith("token_type_ids") and not torch.as_tensor(value).any() and only_marks_images

    unknown = {name: value for name, value in options.items() if name not in known and value is not None}
    return [name for name, value in unknown.items() if not is_plain_text(name, value)]


class Request:
    """`ids` and `mask` are `[batch, tokens]`, on the model's device; `prompts` are the rows without their padding."""

    def __init__(self, model: Model, input_ids: TokenIds | None, options: dict[str, Any]) -> None:
        self._configs = (options.get("generation_config"), model.generation_config)
        self.options = {name: value for name, value in options.items() if name not in ("attention_mask", *IMAGE_INPUTS)}
        rows = [as_token_ids(row) for row in (input_ids if _is_batch(input_ids) else [input_ids])]  # type: ignore[arg-type, union-attr]
        if len({len(row) for row in rows}) != 1:
            raise InputError("the prompts differ in length; pad them on the left, and give the attention_mask")
        ids = torch.stack(rows)
        mask = options.get("attention_mask")
        mask = self._implied_mask(ids) if mask is None else torch.atleast_2d(torch.as_tensor(mask))
        if mask.shape != ids.shape:
            raise InputError(f"the attention mask is {list(mask.shape)}, but the ids are {list(ids.shape)}")
        self.prompts = [row[padding:] for row, padding in zip(rows, left_padding(mask), strict=True)]
        if not all(len(prompt) for prompt in self.prompts):
            raise InputError("the prompt is empty")
        self.ids, self.mask = ids.to(model.device), mask.long().to(model.device)

        kind = options.get("cache_implementation") or "dynamic"
        if kind not in ("dynamic", "static"):
            raise UnsupportedError(f"a restored cache can be dynamic or static, but not {kind}")
        self.static = kind == "static"
        # `generate` repeats the ids for beams and samples, but not a cache that it was given.
        self.copies = max(self.setting("num_beams") or 1, self.setting("num_return_sequences") or 1)
        new_tokens = self.setting("max_new_tokens")
        self.total_length = (
            ids.shape[1] + new_tokens if new_tokens else max(self.setting("max_length") or 0, ids.shape[1] + 20)
        )

    def images(self, model: Model, options: dict[str, Any]) -> Images | None:
        """Raises `UnsupportedError` if they rule a restored cache out."""
        is_plain = len(self.prompts) * self.copies == 1 and self.mask.all() and not self.static
        if options.get("pixel_values") is not None and not is_plain:
            raise UnsupportedError("images in a batch, with beams, with padding or in a static cache")
        return Images.of(model, self.prompts[0], options)

    def setting(self, name: str) -> Any:
        values = (self.options.get(name), *(getattr(config, name, None) for config in self._configs))
        return next((value for value in values if value is not None), None)

    def until_end(self, reply: torch.Tensor) -> torch.Tensor:
        """A row's `[tokens]` reply without the padding that follows its end."""
        ended = torch.isin(reply, self._end_ids()).nonzero()
        return reply[: int(ended[0]) + 1] if len(ended) else reply

    def message_ends(self) -> torch.Tensor:
        """The ids that end a message, whatever this call stops at."""
        ours = self._configs[-1].eos_token_id
        return torch.cat([self._end_ids(), torch.as_tensor([] if ours is None else ours).long().cpu().flatten()])

    def _end_ids(self) -> torch.Tensor:
        ends = self.setting("eos_token_id")
        return torch.as_tensor([] if ends is None else ends, dtype=torch.int64).cpu().flatten()

    def _implied_mask(self, ids: torch.Tensor) -> torch.Tensor:
        """As in Transformers, a padding token that is no end token marks padding."""
        pad = self.setting("pad_token_id")
        if pad is None or int(pad) in self._end_ids():
            return torch.ones_like(ids)
        return (ids != int(pad)).cummax(1).values


def left_padding(attention_mask: torch.Tensor) -> list[int]:
    """How many tokens at the start of each row of a `[batch, tokens]` mask are padding."""
    mask = torch.atleast_2d(torch.as_tensor(attention_mask)).bool()
    if (mask[:, :-1] & ~mask[:, 1:]).any():
        raise InputError("prompts must be padded on the left only; set the tokenizer's padding_side to 'left'")
    padding: list[int] = (~mask).sum(1).tolist()
    return padding


def _is_batch(ids: Any) -> bool:
    if hasattr(ids, "ndim"):
        return bool(ids.ndim == 2)
    return isinstance(ids, list | tuple) and bool(ids) and hasattr(ids[0], "__len__")
