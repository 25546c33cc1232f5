"""What happens once, between loading the weights and serving: the statistics, the last checks and the log line."""

import dataclasses
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.core.kv_cache_utils import partial_hash_hits_enabled
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from spinkv.engines.vllm import PREFIX, budget, probe, settings
from spinkv.kv.cache import count_bytes
from spinkv.kv.layout import STRIP
from spinkv.kv.rope import Rope

logger = init_logger("vllm.spinkv")  # vLLM shows only its own loggers


def prepare(config: Any) -> None:
    """Builders are made for each group of layers, and once more if vLLM profiles with a small pool first."""
    everything = config.compilation_config.static_forward_context.values()
    layers = [x for x in everything if getattr(x, "kv_cache_dtype", "").startswith(PREFIX)]
    if not layers[0].impl.is_prepared:
        _set_statistics(config, layers)
    if config.cache_config.num_gpu_blocks:
        builder = get_kv_cache_config_builder(config)
        groups = planning.get_kv_cache_groups_from_builder(builder, config, get_kv_cache_layer_configs(config))
        if partial_hash_hits_enabled(groups, config.cache_config.hash_block_size or config.cache_config.block_size):
            remedy = "leave out --prefix-match-unit and --kv-cache-dtype-skip-layers, or add --no-enable-prefix-caching"
            raise settings.refuse(config, "prefix hits that end inside a block", remedy)
        logger.info_once(
            _summary(config, layers, groups, builder.get_kv_cache_config_from_groups(config, groups, num_blocks=1))
        )


def _set_statistics(config: Any, layers: list[Any]) -> None:
    found = probe.measure(config, layers) if settings.read(config).probe else {}
    if settings.read(config).probe and (bare := [x for x in layers if x not in found and not x.is_draft_layer]):
        logger.warning("spinkv found no key statistics for %d layers, which will lose more", len(bare))
    starts = STRIP * torch.arange(
        budget.strip_count(config.model_config.max_model_len), device=layers[0].impl.scratch.device
    )
    strips: dict[Rope, torch.Tensor] = {}
    for layer in layers:
        cache = layer.impl.cache
        cache.statistics = found.get(layer, cache.statistics)
        if (rope := cache.statistics.rope).frequencies:
            if rope not in strips:
                strips[rope] = rope.strips(starts[None])
            cache.strips = strips[rope]
        layer.impl.is_prepared = True


def _summary(config: Any, layers: list[Any], groups: list[Any], one_block: Any) -> str:
    """For requests of the greatest length. Padding, recurrent state and layers left in 16 bits all count."""
    context, block_bytes = config.model_config.max_model_len, max(x.size for x in one_block.kv_cache_tensors)
    packed = plain = 0.0
    for group in groups:
        blocks = group.max_allocated_blocks_per_request(config)
        packed += blocks * block_bytes
        for spec in group.kv_cache_specs.values():
            if getattr(spec, "kv_quant_mode", None) == KVQuantMode.CUSTOM:
                tokens = min(blocks * spec.block_size, context)
                plain += tokens * spec.num_kv_heads * (spec.head_size + spec.head_size_v) * 2
            else:
                plain += blocks * dataclasses.replace(spec, page_size_padded=None).page_size_bytes
    pool = config.cache_config.num_gpu_blocks * block_bytes
    side = count_bytes([x for layer in layers for x in (*layer.impl.cache.tensors(), layer.impl.scratch)])
    return (
        f"spinkv {settings.read(config).scheme.name}: {packed / context:,.0f} bytes per token, against "
        f"{plain / context:,.0f} in 16 bits. With {side / 2**20:,.0f} MiB of exact tokens and scratch space beside a "
        f"pool of {pool / 2**20:,.0f} MiB, the true gain is {plain / packed * pool / (pool + side):.2f}x."
    )
