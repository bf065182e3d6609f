"""Every kernel compiles for NVIDIA's and AMD's GPUs, and requests need no kernel that warming up has not made."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvcompress.kernels.triton

HERE = Path(__file__).parent
SOURCE = "".join(path.read_text() for path in Path(kvcompress.kernels.triton.__file__).parent.glob("*.py"))
OTHERS = ["sm_80", "gfx942"]
ENTROPY_CODERS = {"_decode_stripes", "_encode_stripes", "_decode_channels", "_encode_channels"}


@pytest.mark.parametrize("target", ["sm_90", *(pytest.param(name, marks=pytest.mark.other_gpus) for name in OTHERS)])
def test_every_kernel_compiles_once(target, tmp_path):
    search_path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, HERE / "compile_for.py", target]
    found = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    kernels = found["kernels"]
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"@kernel\ndef (\w+)", SOURCE))
    assert found["after_warming_up"] == 0
    assert not any(kernel["shared"] or kernel["barriers"] for kernel in kernels if kernel["name"] in ENTROPY_CODERS)
    assert all(kernel["wide_stores"] for kernel in [k for k in kernels if k["name"] == "_move_rows"][:2])
