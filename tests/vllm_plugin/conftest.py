import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@pytest.fixture
def environment(device):
    """No usage reports, and nothing bound beyond loopback."""
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM; .ci/run installs it for a CPU")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("vLLM takes the card")
    variables = os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device == "cpu":  # vLLM's runner needs Triton, and keeps it without a driver only if the device list is empty
        path = os.pathsep.join(filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")]))
        variables |= {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return variables


@pytest.fixture
def engine(environment, device, tmp_path):
    """Runs `drive.py` in a process of its own."""

    def run(model, dtype, rounds, /, watch=False, variables=None, **options):
        defaults = {"max_model_len": 512, "max_num_seqs": 6, "kv_cache_memory_bytes": 16 << 20, "max_logprobs": 128}
        defaults |= {"dtype": "float32", "enforce_eager": True} if device == "cpu" else {"dtype": "bfloat16"}
        settings = defaults | {"gpu_memory_utilization": 0.02, "model": str(model), "kv_cache_dtype": dtype} | options
        job, result = tmp_path / "job.json", tmp_path / "result.json"
        job.write_text(json.dumps({"engine": settings, "rounds": rounds, "watch": watch}))
        done = subprocess.run(
            [sys.executable, HERE / "drive.py", job, result],
            env=environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (variables or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        if done.returncode:
            raise RuntimeError(done.stdout[-6000:])
        return json.loads(result.read_text()) | {"log": done.stdout}

    return run
