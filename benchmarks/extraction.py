"""Peak memory of extracting and compressing a long prompt, beside the size of its cache. Linux only.

python benchmarks/extraction.py [--tokens 16384 32768]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from memory import peak_bytes, reset_peak, resident_bytes
from transformers import LlamaConfig, LlamaForCausalLM

import kvcompress as kvc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384, 32768])
    args = parser.parse_args()
    # Random and narrow, with a wide feed-forward part, so that activations would dominate a single pass.
    sizes = {"hidden_size": 64, "intermediate_size": 2048, "num_attention_heads": 2, "head_dim": 32}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1000, num_hidden_layers=8, **sizes)).eval()
    kvc.compress(kvc.extract(model, range(9)))
    baseline = resident_bytes()
    for tokens in sorted(args.tokens):
        reset_peak()
        cache = kvc.extract(model, torch.arange(tokens) % 1000)
        with tempfile.TemporaryDirectory() as folder:
            kvc.save(cache, Path(folder, "cache.kvc"))
        beyond = peak_bytes() - baseline - cache.nbytes
        print(f"{tokens} tokens: a cache of {cache.nbytes / 1e6:.0f} MB, and at the peak {beyond / 1e6:.0f} MB more")
        del cache


if __name__ == "__main__":
    main()
