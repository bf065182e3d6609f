"""Peak memory of extracting and compressing a long prompt, beside the size of its cache. Linux only.

python benchmarks/extraction.py [--tokens 16384 32768]
"""

import argparse
import re
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kvcompress as kvc


def memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384, 32768])
    args = parser.parse_args()
    # Random and narrow, with a wide feed-forward part, so that activations would dominate a single pass.
    sizes = {"hidden_size": 64, "intermediate_size": 2048, "num_attention_heads": 2, "head_dim": 32}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1000, num_hidden_layers=8, **sizes)).eval()
    kvc.compress(kvc.extract(model, range(9)))
    baseline = memory("VmRSS")
    for tokens in sorted(args.tokens):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        cache = kvc.extract(model, torch.arange(tokens) % 1000)
        with tempfile.TemporaryDirectory() as folder:
            kvc.save(cache, Path(folder, "cache.kvc"))
        beyond = memory("VmHWM") - baseline - cache.nbytes
        print(f"{tokens} tokens: a cache of {cache.nbytes / 1e6:.0f} MB, and at the peak {beyond / 1e6:.0f} MB more")
        del cache


if __name__ == "__main__":
    main()
