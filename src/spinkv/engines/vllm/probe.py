"""Gathers the key statistics in one forward pass of the loaded model."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.model_executor.layers.attention import Attention
from vllm.tokenizers import cached_tokenizer_from_config

from spinkv import texts
from spinkv.engines import ropes
from spinkv.engines.vllm import activation, settings
from spinkv.kernels import dense
from spinkv.kv.geometry import Geometry
from spinkv.kv.statistics import KeyStatistics


@torch.inference_mode()
def measure(config: Any, layers: list[Any]) -> dict[Any, KeyStatistics]:
    """For those of `layers` that the target model runs. A draft model's go without.

    With no metadata, vLLM's layers skip attention and touch no cache. Hooks put plain attention in its place.
    """
    wanted = {layer for layer in layers if not layer.is_draft_layer}
    owners = [(model, list(model.modules())) for model in activation.models]
    owners = sorted((owner for owner in owners if wanted <= set(owner[1])), key=lambda owner: len(owner[1]))
    if not wanted:
        return {}
    if not owners:
        remedy = 'use --additional-config \'{"spinkv": {"probe": false}}\''
        raise settings.refuse(config, "gathering key statistics on a model that does not generate text", remedy)
    (model, modules), device = owners[0], layers[0].impl.scratch.device  # the innermost takes plain tokens

    tokenizer, shape = cached_tokenizer_from_config(config.model_config), config.model_config
    ids = torch.tensor(texts.probe_tokens(tokenizer, shape.get_vocab_size(), shape.max_model_len), device=device)
    found: dict[Any, KeyStatistics] = {}
    earlier: dict[Any, list[Tensor]] = {}

    def observe(layer: Any, args: tuple[Tensor, ...], options: dict[str, Any], output: Tensor) -> Tensor:
        given = dict(zip(("query", "key", "value"), args, strict=False)) | options
        heads = {"query": layer.num_heads, "key": layer.num_kv_heads, "value": layer.num_kv_heads}
        new = [given[name].view(len(output), count, -1) for name, count in heads.items()]
        q, k, v = (torch.cat(pair) for pair in zip(earlier.pop(layer, [x[:0] for x in new]), new, strict=True))
        if layer in wanted:
            geometry = layer.impl.cache.geometry
        else:
            sizes = layer.num_heads, layer.num_kv_heads, k.shape[2], v.shape[2]
            geometry = Geometry(*sizes, layer.impl.scale, sliding=layer.sliding_window)
        dense.attend(geometry, new[0], k, v, output.view(len(output), layer.num_heads, -1))
        if len(k) < len(ids):
            earlier[layer] = [q, k, v]
        elif layer in wanted:
            found[layer] = KeyStatistics.measure(q, k, ropes.candidates(model, k.shape[2]))
        return output

    hooks = [x.register_forward_hook(observe, with_kwargs=True) for x in modules if isinstance(x, Attention)]
    try:
        # vLLM's own buffers hold only so many tokens.
        for positions in torch.arange(len(ids), device=device).split(config.scheduler_config.max_num_batched_tokens):
            if config.lora_config is not None:
                owners[-1][0].lora_manager.set_adapter_mapping(
                    LoRAMapping((0,) * len(positions), (0,), is_prefill=True)
                )
            with set_forward_context(None, config, num_tokens=len(positions), skip_compiled=True):
                model(input_ids=ids[positions], positions=positions, intermediate_tensors=None)
    finally:
        for hook in hooks:
            hook.remove()
    return {layer: x for layer, x in found.items() if (x.mean + x.balance).isfinite().all()}
