"""The vLLM plugin. vLLM calls `register` once in each of its processes, whether or not spinkv is used."""

import inspect
import sys
from typing import Any

from spinkv.kv.scheme import PAGED

PREFIX = "spin_"
SERIES = "0.35."


def register() -> None:
    import torch
    import vllm

    if not vllm.__version__.startswith(SERIES):
        if _asked_for():
            raise ValueError(
                f"spinkv's {PREFIX}… KV cache dtypes need vLLM {SERIES}x, and this is vLLM {vllm.__version__}; "
                f"run: pip install 'vllm=={SERIES}*'"
            )
        return

    from vllm.config.cache import register_kv_cache_dtype
    from vllm.v1.kv_cache_interface import KVQuantMode

    from spinkv.engines.vllm import activation

    class Handler:
        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> Any:
            return KVQuantMode.CUSTOM

    for scheme in PAGED:
        register_kv_cache_dtype(PREFIX + scheme)(type("Handler", (Handler,), {"name": PREFIX + scheme}))
    torch.nn.modules.module.register_module_module_registration_hook(activation.on_submodule)


def _asked_for() -> bool:
    """Other versions may have no hook for a dtype. They load plugins from the command line or from `EngineArgs`."""
    callers = (caller.frame.f_locals.get("self") for caller in inspect.stack(0))
    dtypes = (getattr(caller, "__dict__", {}).get("kv_cache_dtype") for caller in callers)
    words = (word.rpartition("=")[2] for word in sys.argv)
    return any(isinstance(x, str) and x.startswith(PREFIX) and x[len(PREFIX) :] in PAGED for x in (*words, *dtypes))
