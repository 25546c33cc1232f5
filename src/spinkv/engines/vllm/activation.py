"""Puts spinkv's back end in vLLM's registry while a model that asked for it is being built, and not otherwise.

vLLM tells a plugin neither when that is nor which model it built. But torch reports every submodule that is attached,
and a model attaches its embedding before it makes its first attention layer.
"""

import weakref
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from spinkv.engines.vllm import PREFIX, settings

# vLLM's automatic choice never tries CUSTOM. This is the last slot that it does try.
SLOT = AttentionBackendEnum.TURBOQUANT
_BACKEND = "spinkv.engines.vllm.backend.SpinBackend"

models: weakref.WeakSet[Any] = weakref.WeakSet()  # the language models built with a spin_ dtype


def on_submodule(parent: Module, name: str, child: Module | None) -> None:
    if is_compiling():  # a forward pass that slices its list of layers attaches them anew
        return
    config = get_current_vllm_config_or_none()
    if settings.in_use(config):
        settings.check(config)
        register_backend(SLOT, _BACKEND)
        if str(getattr(child, "kv_cache_dtype", "")).startswith(PREFIX) and hasattr(child, "attn_backend"):
            _adopt(config, child)
        if hasattr(type(parent), "compute_logits"):
            models.add(parent)
    elif config is not None and SLOT.get_path() == _BACKEND and not models:  # a later engine in the same process
        SLOT.clear_override()


def _adopt(config: Any, layer: Any) -> None:
    """Some models pick a back end for themselves, or wrap the chosen one and change what its rows mean."""
    if ".".join(layer.attn_backend.full_cls_name()) != _BACKEND:
        raise settings.refuse(config, f"this model's own kind of attention ({layer.attn_backend.__name__})")
    if not hasattr(layer.impl, "cache"):  # a layer may be attached in several places
        layer.impl.complete(config, layer)
