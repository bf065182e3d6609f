"""Prefill with tensor parallelism, compress the cache, decode from it, and measure what that cost in F1.

torchrun --nproc-per-node 3 examples/tensor_parallel.py HuggingFaceTB/SmolLM2-135M-Instruct [QUESTIONS_FILE]
"""

import os
import sys

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import kvcompress as kvc
from kvcompress.eval.sample import SAMPLE

name, parallel = sys.argv[1], DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
model = AutoModelForCausalLM.from_pretrained(name, distributed_config=parallel)
tokenizer = AutoTokenizer.from_pretrained(name)
passages = kvc.read_questions(sys.argv[2]) if len(sys.argv) > 2 else [SAMPLE]

# Every rank runs every line. With no profile for the model yet, this calibrates first.
result = kvc.evaluate(model, tokenizer, passages, ["transform"])

ids = tokenizer(passages[0].context).input_ids
cache = kvc.gather(model, kvc.extract(model, ids))  # this rank's heads, and then all of them
data = kvc.compress(cache, "transform")  # loads at any parallel size
output = kvc.generate(model, ids, kvc.decompress(data), max_new_tokens=12)

if dist.get_rank() == 0:
    print(f"{cache.nbytes / len(data):.1f} times smaller; it goes on: {tokenizer.decode(output[0, len(ids) :])!r}")
    for row in result.summaries:
        print(f"{row.codec}: F1 {row.f1:.1f} at {row.ratio:.1f} times")
dist.destroy_process_group()
