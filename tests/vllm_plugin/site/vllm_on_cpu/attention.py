"""Uncompressed attention in plain torch, for the layers and the engines that do not use spinkv."""

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf

from spinkv.kernels import dense
from spinkv.kv.geometry import Geometry


class PlainBuilder(AttentionMetadataBuilder):
    def __init__(self, *args):
        super().__init__(*args)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class PlainImpl(AttentionImpl):
    def __init__(self, heads, size, scale, kv_heads, alibi, sliding, kv_cache_dtype, softcap, *unused):
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self.geometry = Geometry(heads, kv_heads, size, size, scale, softcap, sliding)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **unused):
        output.zero_()
        if (m := attn_metadata) is None or (m.slot_mapping < 0).all():
            return output
        starts, size = m.query_start_loc_cpu.tolist(), kv_cache.shape[2]
        places = []
        for table, length, a, b in zip(m.block_table_tensor, m.seq_lens.tolist(), starts, starts[1:], strict=False):
            index = torch.arange(self.geometry.oldest(length - (b - a)), length)
            places.append((table[index // size].long(), index % size, slice(a, b)))
            kv_cache[places[-1][0][a - b :], :, places[-1][1][a - b :]] = torch.cat([key[a:b], value[a:b]], -1)
        for blocks, slots, tokens in places:
            dense.attend(self.geometry, query[tokens], *kv_cache[blocks, :, slots].chunk(2, -1), output[tokens])
        return output


class PlainBackend(AttentionBackend):
    get_name = staticmethod(lambda: "TORCH_SDPA")
    get_impl_cls = staticmethod(lambda: PlainImpl)
    get_builder_cls = staticmethod(lambda: PlainBuilder)
    get_supported_kernel_block_sizes = staticmethod(lambda kv_cache_spec=None: [MultipleOf(16)])
