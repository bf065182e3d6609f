"""The identity of a loaded model."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from huggingface_hub import constants

from kvcompress.connectors.transformers.forward import Model, text_config
from kvcompress.core.errors import FormatError, UnsupportedError, UsageError
from kvcompress.core.identity import Sample, checkpoint_samples, model_digest, sample_of
from kvcompress.core.layout import ModelId

_given: WeakKeyDictionary[Model, str] = WeakKeyDictionary()


def set_identity(model: Model, identity: str) -> None:
    """Replaces the computed identity. From then on, it is for the caller to change it when the weights change."""
    if not identity.strip():
        raise UsageError("a model identity cannot be empty")
    _given[model] = identity


def identify(model: Model) -> ModelId:
    """The identity of the model's checkpoint if its weights are still those, and otherwise of the weights it has."""
    name = model.name_or_path or type(model).__name__
    if model in _given:
        return ModelId(name, _given[model])
    config = text_config(model).to_dict()
    weights = dict(model.named_parameters())
    loaded = {key: sample_of(weight) for key, weight in weights.items() if not weight.is_meta}
    for folder in _checkpoint_folders(model.name_or_path):
        with suppress(FormatError):  # the model did not come from a damaged checkpoint
            stored = checkpoint_samples(folder)
            if stored and all(
                _is_stored(key, sample, stored, model.base_model_prefix) for key, sample in loaded.items()
            ):
                return ModelId(name, model_digest(config, stored))
    if len(loaded) < len(weights):
        raise UnsupportedError(
            "some weights are offloaded and the rest match no checkpoint, so the model cannot be told from others; "
            "name it with set_identity or --model-id"
        )
    return ModelId(name, model_digest(config, loaded))


def _checkpoint_folders(name: str) -> Iterator[Path]:
    if not name:
        return
    if Path(name).is_dir():
        yield Path(name)
    else:  # a loaded model does not say which revision it is
        yield from sorted(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*"))


def _is_stored(key: str, sample: Sample, stored: Mapping[str, Sample], prefix: str) -> bool:
    """Loading may have cast the tensor, and put the base model's prefix before its name."""
    found = stored.get(key) or stored.get(key.removeprefix(f"{prefix}."))
    if found is None or found.shape != sample.shape:
        return False
    return found.values.to(sample.values.dtype).float().equal(sample.values.float())
