"""Turns vLLM's description of a step into spinkv's, once for all the layers that share a block table."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, max_decode_query_len

from spinkv import kernels
from spinkv.engines.vllm import prefill, startup
from spinkv.engines.vllm.exact import Tracker
from spinkv.kernels import reference
from spinkv.kv.cache import Row, Step


@dataclass
class Run:
    """Neighbouring rows that are all decoding, or all not."""

    step: Step
    decoding: bool
    starts: list[int]  # of their tokens, and then the end
    bounds: list[int]  # none is longer than this
    passes: dict[object, list[prefill.Pass]] = field(default_factory=dict)  # by what a layer's plan depends on


@dataclass
class SpinMetadata:
    runs: list[Run]


class SpinBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        startup.prepare(vllm_config)  # the first moment at which the weights are loaded and the model can run
        layers = vllm_config.compilation_config.static_forward_context
        self._layers = [layer for name, layer in layers.items() if name in layer_names]
        self._decode = min(kernels.SHORT, max_decode_query_len(vllm_config))
        most = max(
            vllm_config.scheduler_config.max_num_seqs, vllm_config.compilation_config.max_cudagraph_capture_size or 0
        )
        self._rows = torch.zeros(most, len(Row._fields), dtype=torch.int32, device=device)  # graphs keep its address
        self._tracker: Tracker | None = None
        # EAGLE and MTP heads take the target's metadata for their first pass, and then a builder of their own. Only
        # one of the two can keep track of their exact tokens.
        drafting = all(layer.is_draft_layer for layer in self._layers)
        self._exact = not drafting or vllm_config.speculative_config.method == "draft_model"

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        on_host = kernels.choose(vllm_config.device_config.device_type) is reference
        if on_host or max_decode_query_len(vllm_config) > kernels.SHORT:
            return AttentionCGSupport.NEVER
        return AttentionCGSupport.UNIFORM_BATCH

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> SpinMetadata:
        m, count = common_attn_metadata, common_attn_metadata.num_reqs
        if m.causal is not True:
            raise ValueError(
                "spinkv does causal attention only; use another speculative method, or --kv-cache-dtype auto"
            )
        starts = m.query_start_loc_cpu[: count + 1].tolist()
        sizes = [b - a for a, b in itertools.pairwise(starts)]
        known = m.seq_lens_cpu_upper_bound
        bounds = (m.seq_lens if known is None else known)[:count].tolist()
        bounds += [0] * (count - len(bounds))
        may_begin = self._exact and any(0 < size >= bound for size, bound in zip(sizes, bounds, strict=True))

        if self._tracker is None:  # the pool is there by now
            caches = [layer.impl.cache for layer in self._layers]
            pages = len(self._layers[0].kv_cache)
            window = caches[0].window if self._exact else 0
            self._tracker = Tracker(len(caches[0].ring), window, [cache.first for cache in caches], pages)
        rows, table = self._rows[:count], m.block_table_tensor[:count]
        rows.copy_(
            self._tracker.rows(m.query_start_loc[: count + 1], m.seq_lens[:count], table, m.slot_mapping, may_begin)
        )

        runs, begin = [], 0
        for decoding, group in itertools.groupby(sizes, lambda size: size <= self._decode):
            own = list(group)
            end = begin + len(own)
            if max(own):
                step = Step(rows[begin:end], table[begin:end], max(own))
                runs.append(Run(step, decoding, starts[begin : end + 1], bounds[begin:end]))
            begin = end
        return SpinMetadata(runs)
