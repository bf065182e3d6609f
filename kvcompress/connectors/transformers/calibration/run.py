"""Calibration from start to end."""

import random
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from msgspec.structs import replace

from kvcompress.codecs.transform.fitting import fit_profile
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_home import (
    ProfileLike,
    keep_profile,
    load_profile,
    profile_for_model,
    require_writable_home,
    without_state,
)
from kvcompress.codecs.transform.profile_info import Calibration
from kvcompress.codecs.transform.statistics import Statistics, choose_groups, groups_of_size
from kvcompress.connectors.transformers.calibration.probes import NoGradients, hold_back, make_case, sample_gradients
from kvcompress.connectors.transformers.calibration.texts import pieces_of, sample_texts
from kvcompress.connectors.transformers.extraction import extract, gather
from kvcompress.connectors.transformers.forward import Model, Tokenizer, context_length, evaluating
from kvcompress.connectors.transformers.identity import identify
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.connectors.transformers.rope_probe import probe_ropes
from kvcompress.core.errors import UsageError
from kvcompress.core.layout import Layout
from kvcompress.core.progress import log, track
from kvcompress.core.shards import whole_layout


class _Effort(NamedTuple):
    samples: int
    sample_tokens: int
    held_back: int
    label_draws: int


_FULL = _Effort(samples=56, sample_tokens=560, held_back=8, label_draws=2)
_QUICK = _Effort(samples=14, sample_tokens=400, held_back=2, label_draws=2)
_MIN_SAMPLE_TOKENS = 32


def calibrate(
    model: Model,
    tokenizer: Tokenizer,
    texts: str | Sequence[str] = (),
    *,
    quick: bool = False,
    samples: int | None = None,
    sample_tokens: int | None = None,
    group_layers: int | None = None,
    seed: int = 0,
) -> Profile:
    """Makes the model's profile for the transform codec, and keeps it in the data folder.

    It reads `samples` pieces of `sample_tokens` tokens from `texts`; the model writes those that `texts` cannot
    supply. A `quick` profile is rougher, and is used only where it is named. `group_layers` sets how many layers
    are coded together: more gives smaller caches and a larger profile.
    """
    effort = _QUICK if quick else _FULL
    samples = effort.samples if samples is None else samples
    sample_tokens = effort.sample_tokens if sample_tokens is None else sample_tokens
    if samples < 1 or sample_tokens < _MIN_SAMPLE_TOKENS or (group_layers is not None and group_layers < 1):
        raise UsageError(
            f"calibration needs at least 1 sample, {_MIN_SAMPLE_TOKENS} tokens in each and 1 layer a group"
        )
    if length := context_length(model):
        sample_tokens = min(sample_tokens, length // 2)  # the rest is for the probe and the chat template
    require_writable_home(quick)

    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    total = samples + min(effort.held_back, samples)
    pieces = pieces_of(tokenizer, [texts] if isinstance(texts, str) else texts, total, sample_tokens, rng)
    if 0 < len(pieces) < total:
        log.info("The text gives %d of the %d samples; the model writes the rest.", len(pieces), total)
    written = sample_texts(model, tokenizer, total - len(pieces), sample_tokens, seed)
    held_numbers = set(rng.sample(range(total), total - samples))

    shape = _shape_of(model)
    groups = groups_of_size(shape, group_layers) if group_layers else choose_groups(shape, _profile_budget(model))
    statistics, held_back, tokens = Statistics(shape, groups, probe_ropes(model)), [], 0
    weighted = True
    with evaluating(model):
        for number, text in enumerate(track(chain(pieces, written), "Reading samples", total)):
            case = make_case(tokenizer, text, rng.random() < 0.5, rng)
            part = extract(model, case.context)
            probe, cache = case.context[part.tokens :] + case.probe, gather(model, part)
            if number in held_numbers:
                held_back.append(hold_back(model, cache, probe))
                continue
            tokens += cache.tokens
            statistics.add_cache(cache)
            try:
                for gradient in sample_gradients(model, part, probe, effort.label_draws, generator) if weighted else ():
                    statistics.add_gradient(gradient)
            except NoGradients as reason:
                weighted = False
                log.warning("Calibrating without gradients (%s), so caches will be larger at equal quality.", reason)
        source = (
            "the model's own text" if not pieces else "given text" if len(pieces) == total else "given and own text"
        )
        profile = fit_profile(statistics, Calibration(quick, source, samples, tokens, statistics.weighted), held_back)
    profile = _same_on_every_rank(model, profile) or profile
    log.info("Kept profile %s as %s", profile.id, keep_profile(profile))
    return profile


def _same_on_every_rank(model: Model, profile: Profile | None) -> Profile | None:
    """Rank 0's. Ranks may differ by rounding, or in what their hosts' data folders hold."""
    ranks = placement_of(model).ranks
    ids = ranks.numbers([int(profile.id[:15], 16) if profile else -1])
    if ids[0] == [-1] or all(other == ids[0] for other in ids):
        return None if ids[0] == [-1] else profile
    return Profile.from_bytes([ranks.from_first(profile.to_bytes() if profile and ranks.rank == 0 else b"")])


def ensure_profile(
    model: Model, tokenizer: Tokenizer, given: ProfileLike | None = None, quick: bool = False
) -> Profile:
    """`given`, or the model's newest kept profile, or a new one. With `quick`, a quick one serves too."""
    if given is not None:
        profile = load_profile(given)
        profile.groups_in(_shape_of(model))
        return profile
    identity = identify(model)
    kept = profile_for_model(identity) or (profile_for_model(identity, quick=True) if quick else None)
    if found := _same_on_every_rank(model, kept):
        return found
    log.warning("There is no profile for %s, so it is being calibrated now. This takes minutes, once.", identity)
    return calibrate(model, tokenizer, quick=quick)


def _shape_of(model: Model) -> Layout:
    return replace(without_state(whole_layout(placement_of(model).shape)), model=identify(model))


def _profile_budget(model: Model) -> int:
    """2% of the 16-bit weights for a large model. A small one may take a quarter, up to 1 GB."""
    weights = 2 * sum(weight.numel() for weight in model.parameters())
    return int(max(0.02 * weights, min(0.25 * weights, 1e9), 16e6))
