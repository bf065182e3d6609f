"""Calibration from start to end."""

import random
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import msgspec
import torch
import xxhash
from msgspec.structs import replace
from safetensors.torch import load, save

from kvcompress.codecs.transform.checkpoint import Checkpoint, Tensors
from kvcompress.codecs.transform.fitting import HeldBack, fit_profile
from kvcompress.codecs.transform.groups import plan_groups
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_home import (
    ProfileLike,
    data_folder,
    keep_profile,
    load_profile,
    profile_for_model,
    require_writable_home,
    without_state,
)
from kvcompress.codecs.transform.profile_info import VERSION, Calibration
from kvcompress.codecs.transform.statistics import Statistics
from kvcompress.connectors.transformers.calibration.cases import CONTINUATION, QUESTIONS, QUOTES, Case, make_case
from kvcompress.connectors.transformers.calibration.probes import NoGradients, hold_back, sample_gradients
from kvcompress.connectors.transformers.calibration.texts import choose_texts
from kvcompress.connectors.transformers.extraction import extract, gather
from kvcompress.connectors.transformers.forward import Model, Tokenizer, context_length, evaluating
from kvcompress.connectors.transformers.identity import identify
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.connectors.transformers.ranks import Ranks
from kvcompress.connectors.transformers.rope_probe import probe_ropes
from kvcompress.core.errors import UsageError
from kvcompress.core.layout import Layout
from kvcompress.core.progress import log, track
from kvcompress.core.shards import whole_layout


class _Effort(NamedTuple):
    samples: int
    sample_tokens: int
    held_back: int


_FULL = _Effort(samples=78, sample_tokens=740, held_back=12)
_QUICK = _Effort(samples=20, sample_tokens=512, held_back=3)
_MIN_SAMPLE_TOKENS = 32
# A wider group's components would fit only the samples.
_TOKENS_PER_CHANNEL = 4
# Answers are short, so one draw of their labels says less than one of the other probes'.
_DRAWS = {CONTINUATION: 1, QUOTES: 1, QUESTIONS: 2}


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
    kvtc: bool = False,
) -> Profile:
    """Makes the model's profile for the transform codec, and keeps it in the data folder.

    It reads `samples` pieces of `sample_tokens` tokens: up to two thirds from `texts`, and the rest from its own
    corpus. A `quick` profile is rougher. `group_layers` sets how many layers are coded together: more gives smaller
    caches and a larger profile. `kvtc` makes a baseline in that method's style, with no gradients and all layers in
    one group. Quick and KVTC profiles are used only where they are named. After an interruption, the same call goes on
    from its last checkpoint.
    """
    effort = _QUICK if quick else _FULL
    samples = effort.samples if samples is None else samples
    sample_tokens = effort.sample_tokens if sample_tokens is None else sample_tokens
    if samples < 1 or sample_tokens < _MIN_SAMPLE_TOKENS:
        raise UsageError(f"calibration needs at least 1 sample, and {_MIN_SAMPLE_TOKENS} tokens in each")
    if length := context_length(model):
        sample_tokens = min(sample_tokens, length // 2)  # the rest is for the probe and the chat template
    require_writable_home(quick or kvtc)
    shape, ranks = _shape_of(model), placement_of(model).ranks
    widest = max(samples, _QUICK.samples) * max(sample_tokens, _QUICK.sample_tokens) // _TOKENS_PER_CHANNEL
    groups = plan_groups(shape, profile_budget(model), group_layers, kvtc, widest)

    rng, held = random.Random(seed), min(effort.held_back, samples)
    chosen, given = choose_texts(
        tokenizer, [texts] if isinstance(texts, str) else texts, samples + held, sample_tokens, rng
    )
    if len(chosen) < samples + held:
        log.warning("There is text for only %d of the %d samples; give more with --text.", len(chosen) - held, samples)
    held_numbers = {(2 * number + 1) * len(chosen) // (2 * held) for number in range(held)}

    cases: list[Case] = []
    held_cases: list[Case] = []
    for number, text in enumerate(chosen):
        as_chat = (len(held_cases) if number in held_numbers else number) % 2 == 0
        (held_cases if number in held_numbers else cases).append(make_case(tokenizer, text, as_chat, rng, room=length))

    # Each rank sums and fits only its share of the groups.
    statistics = Statistics(shape, groups, probe_ropes(model), range(ranks.rank, len(groups), ranks.size))
    checkpoint = _checkpoint_for(model, VERSION, cases, held_cases, groups, seed, kvtc)
    with evaluating(model):
        tokens = _read(model, cases, statistics, not kvtc, seed, checkpoint)
        held_back = [_hold_back(model, case) for case in held_cases]
        source = "given text and the corpus" if given else "the corpus"
        calibration = Calibration(quick, source, len(cases), tokens, statistics.weighted, kvtc)
        profile = fit_profile(statistics, calibration, held_back, partial(_from_owner, ranks), model.device, checkpoint)
    profile = _same_on_every_rank(model, profile) or profile
    if profile.info.is_starved and not (quick or kvtc):
        log.warning("%d tokens are far too few, so caches will be much larger. A fuller profile is preferred.", tokens)
    log.info("Kept profile %s as %s", profile.id, keep_profile(profile))
    ranks.barrier()
    checkpoint.clear()
    return profile


def _checkpoint_for(model: Model, *settings: object) -> Checkpoint:
    """Its folder is named by all that the sums depend on, so another calibration never finds it."""
    ranks, weights = placement_of(model).ranks, {f"{weight.dtype} {weight.device}" for weight in model.parameters()}
    key = msgspec.json.encode([version("kvcompress"), identify(model).digest, sorted(weights), ranks.size, *settings])
    folder = data_folder() / "calibrations" / f"{xxhash.xxh3_64_hexdigest(key)}-{ranks.rank}"
    return Checkpoint(folder, lambda number: min(ranks.numbers([int(number)]))[0])


def _read(
    model: Model, cases: Sequence[Case], statistics: Statistics, weighted: bool, seed: int, checkpoint: Checkpoint
) -> int:
    """Adds the cases that the checkpoint lacks. Returns the tokens of all."""
    generator, tokens = torch.Generator().manual_seed(seed), 0
    done, kept = checkpoint.last_sums()
    if kept:
        log.info("Going on from a checkpoint, after %d of %d samples.", done, len(cases))
        statistics.restore(kept)
        generator.set_state(kept["generator"])
        if weighted and not kept["weighted"]:
            log.warning("That run had no gradients, so neither has this. Delete calibrations/ to begin again.")
        tokens, weighted = int(kept["tokens"]), bool(kept["weighted"])

    def sums() -> Tensors:
        ours = {"tokens": torch.tensor([tokens]), "weighted": torch.tensor([int(weighted)])}
        return statistics.sums() | ours | {"generator": generator.get_state()}

    for number in track(range(done, len(cases)), "Reading samples (stage 1 of 3)", len(cases) - done):
        part = extract(model, cases[number].context)
        case, cache = cases[number].resumed_from(part.tokens), gather(model, part)
        tokens += cache.tokens
        probes = [(case.as_one(kind), _DRAWS[kind]) for kind in case.probes if weighted]
        try:
            statistics.add(cache, (g for probe in probes for g in sample_gradients(model, part, *probe, generator)))
        except NoGradients as reason:
            weighted = False
            statistics.add(cache)
            log.warning("Calibrating without gradients (%s), so caches will be larger at equal quality.", reason)
        checkpoint.note_sums(number + 1, sums, is_last=number + 1 == len(cases))
    return tokens


def _hold_back(model: Model, case: Case) -> HeldBack:
    part = extract(model, case.context)
    return hold_back(model, gather(model, part), case.resumed_from(part.tokens).probes)


def _from_owner(ranks: Ranks, group: int, tensors: Tensors) -> Tensors:
    return tensors if ranks.size == 1 else load(ranks.from_rank(group % ranks.size, save(tensors)))


def _same_on_every_rank(model: Model, profile: Profile | None) -> Profile | None:
    """Rank 0's. Ranks may differ by rounding, or in what their hosts' data folders hold."""
    ranks = placement_of(model).ranks
    ids = ranks.numbers([int(profile.id[:15], 16) if profile else -1])
    if ids[0] == [-1] or all(other == ids[0] for other in ids):
        return None if ids[0] == [-1] else profile
    return Profile.from_bytes([ranks.from_rank(0, profile.to_bytes() if profile and ranks.rank == 0 else b"")])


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
    kept = kept if kept and kept.info.has_presets else None  # one from dumps is worse than one made now
    if found := _same_on_every_rank(model, kept):
        return found
    log.warning("There is no profile for %s, so it is being calibrated now. This takes minutes, once.", identity)
    return calibrate(model, tokenizer, quick=quick)


def _shape_of(model: Model) -> Layout:
    return replace(without_state(whole_layout(placement_of(model).shape)), model=identify(model))


def profile_budget(model: Model) -> int:
    """2% of the 16-bit weights for a large model. A small one may take a quarter, up to 1 GB."""
    weights = 2 * sum(weight.numel() for weight in model.parameters())
    return int(max(0.02 * weights, min(0.25 * weights, 1e9), 16e6))
