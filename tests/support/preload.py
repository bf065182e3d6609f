"""What the fork server of `processes` imports. None of it is ours, so each process still imports that for itself."""

import gc
import os
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import forkserver

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA would not survive a fork
gc.disable()

MODULES = [
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "accelerate",
    "pytest",
    "matplotlib.figure",
    "torch.distributed.tensor.parallel",
]
IN_VLLM = ["vllm.entrypoints.launchers.api_server.entry", "vllm.v1.worker.cpu_worker", "vllm.v1.engine.core"]
for name in MODULES + (IN_VLLM if find_spec("vllm") else []):
    with suppress(ImportError):  # another version then only starts more slowly
        import_module(name)

# A process that starts others asks this same server.
forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None

gc.freeze()
gc.enable()
