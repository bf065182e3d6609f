"""Calibration's time and memory at a large model's width, on a random model with one group's worth of its layers.

python benchmarks/calibration.py CONFIG_FOLDER [--tokenizer M] [--samples N] [--sample-tokens N]
"""

import argparse
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from memory import peak_bytes, reset_peak, resident_bytes
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import kvcompress as kvc
from kvcompress.codecs.transform import fitting
from kvcompress.codecs.transform.groups import plan_groups
from kvcompress.codecs.transform.statistics import Statistics
from kvcompress.connectors.transformers.calibration import probes, run
from kvcompress.core.layout import LayerLayout, Layout, TensorLayout

seconds = Counter[str]()


def time_calls(owner: Any, name: str, label: str) -> None:
    """A call's time counts for the innermost label only."""
    original: Callable[..., Any] = getattr(owner, name)

    def timed(*arguments: Any, **options: Any) -> Any:
        started, inner = perf_counter(), seconds.total()
        result = original(*arguments, **options)
        seconds[label] += perf_counter() - started - (seconds.total() - inner)
        return result

    setattr(owner, name, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=1)
    parser.add_argument("--sample-tokens", type=int, default=740)
    arguments = parser.parse_args()
    config, tokenizer = AutoConfig.from_pretrained(arguments.config), AutoTokenizer.from_pretrained(arguments.tokenizer)

    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(config)
    tensors = tuple(TensorLayout(name, "bfloat16", config.head_dim) for name in ("key", "value"))
    layer, layers = LayerLayout(0, 0, *[config.num_key_value_heads] * 2, tensors), config.num_hidden_layers
    groups = plan_groups(Layout(0, 0, layers, dict.fromkeys(range(layers), layer)), run.profile_budget(whole))
    size = layer.row_width**2 * sum(len(group) ** 2 for group in groups) / 2  # half of the components, in 8 bits
    weights = 2 * sum(weight.numel() for weight in whole.parameters())
    print(f"Whole model: {len(groups)} groups; a profile of {size / 1e9:.2f} GB, {size / weights:.2%} of the weights")

    config.num_hidden_layers, config.vocab_size = len(groups[0]), len(tokenizer)
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    before = resident_bytes()
    reset_peak()
    for owner, name in ((run, "extract"), (probes, "_predict"), (torch.autograd, "grad")):
        time_calls(owner, name, "the model's passes")
    time_calls(Statistics, "add", "sums")
    time_calls(Statistics, "fit", "fitting")
    time_calls(fitting, "_measure", "coding for the curve")
    with tempfile.TemporaryDirectory() as os.environ["KVCOMPRESS_HOME"]:
        options = {"samples": arguments.samples, "sample_tokens": arguments.sample_tokens}
        profile = kvc.calibrate(model, tokenizer, group_layers=len(groups[0]), **options)

    print(f"One group of {len(groups[0])} layers, {arguments.samples} samples and as many held back:")
    for label, spent in seconds.items():
        print(f"  {label}: {spent:.1f} s")
    print(f"  peak memory beyond the weights: {(peak_bytes() - before) / 1e9:.2f} GB")
    print(f"  profile: {profile.nbytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
