import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
EVERYTHING = {"dim": 80, "value_dim": 64, "turning": 16, "softcap": 5.0, "sliding": 99, "alibi": True, "sinks": True}


@pytest.mark.parametrize(("capability", "options"), [(90, {"dim": 128}), (86, EVERYTHING | {"scheme": "k4v8"})])
def test_the_gpu_kernels_compile_for_real_cards(capability, options):
    command = [sys.executable, Path(__file__).with_name("compile_offline.py"), str(capability), json.dumps(options)]
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = json.loads(done.stdout)
    assert len(kernels) == 6 and kernels["packed_kernel"]["int8"]
    assert max(kernel["shared"] for kernel in kernels.values()) <= 99 << 10  # what the smallest of those cards has
