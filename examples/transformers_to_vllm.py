"""Prefill in Transformers, on any number of ranks, and decode in vLLM from the stored cache.

torchrun --nproc-per-node 3 examples/transformers_to_vllm.py prefill MODEL STORE [CODEC]
python examples/transformers_to_vllm.py decode MODEL STORE [CODEC] [VLLM_ARGUMENTS_AS_JSON]
"""

import json
import os
import sys

import kvcompress as kvc
from kvcompress.eval.sample import SAMPLE

PROMPT = f"{SAMPLE.context}\n\nThe lighthouse was designed by"
DTYPE = "float32"  # both engines must store the same one; on a GPU, use the checkpoint's


def prefill(name, url, codec="lossless"):
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.distributed import DistributedConfig

    parallel = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE, distributed_config=parallel)
    ids = AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
    with kvc.Store(url, codec) as store:
        kvc.generate(model, ids, store=store, max_new_tokens=1)
    dist.destroy_process_group()


def decode(name, url, codec="lossless", arguments="{}"):
    from vllm import LLM, SamplingParams

    from kvcompress.connectors.vllm import transfer_config

    llm = LLM(name, dtype=DTYPE, kv_transfer_config=transfer_config(url, codec=codec), **json.loads(arguments))
    (result,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=12))
    print(f"Loaded {result.num_cached_tokens} of {len(result.prompt_token_ids)} tokens: {result.outputs[0].text!r}")


if __name__ == "__main__":
    {"prefill": prefill, "decode": decode}[sys.argv[1]](*sys.argv[2:])
