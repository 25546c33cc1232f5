"""What the plugin says at start-up, with vLLM's own configuration objects."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from tiny import tiny

from spinkv.engines.vllm import register

SCRIPT = """
import sys, torch
from pathlib import Path
from spinkv.engines.vllm import offload
from vllm import EngineArgs
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.v1.attention.backends.registry import AttentionBackendEnum

def configured(dtype, **options):
    arguments = EngineArgs(sys.argv[1], skip_tokenizer_init=True, enforce_eager=True, kv_cache_dtype=dtype, **options)
    return set_current_vllm_config(arguments.create_engine_config())

def build(dtype="spin_k3v3", **options):
    try:
        with configured(dtype, **options):
            torch.nn.Sequential(torch.nn.Identity())
        print("said: slot taken", AttentionBackendEnum.TURBOQUANT.is_overridden())
    except ValueError as error:
        print("said:", " ".join(str(error).split()))

def compiled(dtype, **options):
    layers = torch.nn.ModuleList([torch.nn.ReLU(), torch.nn.Tanh()])
    with configured(dtype, **options):
        print("said:", torch.compile(lambda x: layers[:1][0](x), fullgraph=True, backend="eager")(torch.ones(1)))

build("auto")
build()
build("auto")
build("spin_k5v3")
build(block_size=16)
build(attention_backend="FLASH_ATTN")
build(additional_config={"spinkv": {"windw": 8}})
build(additional_config={"spinkv": {"window": -1}})
build(additional_config={"spinkv": {"scheme": "k4v4"}})
build(additional_config={"spinkv": {"scheme": sys.argv[1] + "/bits.json"}})
build(kv_transfer_config=KVTransferConfig(kv_connector="OffloadingConnector", kv_role="kv_both"))
compiled("spin_k3v3", kv_transfer_config=KVTransferConfig(**offload.transfer_config(Path("spinkv.yaml"))))
"""


@pytest.mark.parametrize("device", ["cpu"])
def test_what_is_not_supported_is_refused_with_the_cause(environment, tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "bits.json").write_text('{"default": "k3v3", "layers": {"2": "k8v8"}}')
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], env=environment, capture_output=True, text=True)
    said = [line for line in done.stdout.splitlines() if line.startswith("said: ")]
    expected = ["taken False", "taken True", "taken False", "spin_k3v3", "multiple of 64", "leave that flag out"]
    expected += ['"probe" and "window"', "window must be", "use spin_k4v4", "has layers 0 to 1", "OffloadingConnector"]
    expected += ["tensor([1.])"]  # the checks stay out of a compiled forward pass that slices its layers
    assert len(said) == len(expected), done.stderr[-3000:]
    for line, cause in zip(said, expected, strict=True):
        assert cause in line


def test_another_version_of_vllm_is_refused_only_if_spinkv_is_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.31.2"))

    class EngineArgs:
        def __init__(self, dtype):
            self.kv_cache_dtype = dtype
            register()

    EngineArgs("fp8")
    with pytest.raises(ValueError, match=r"need vLLM 0\.35\.x, and this is vLLM 0\.31\.2"):
        EngineArgs("spin_k3v3")
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "--kv-cache-dtype=spin_k4v4"])
    with pytest.raises(ValueError, match="need vLLM"):
        register()
