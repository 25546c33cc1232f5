"""The memory that spinkv holds beside vLLM's pool."""

from collections.abc import Sequence

from spinkv.kv.geometry import Geometry
from spinkv.kv.layout import PAGE, STRIP

SCRATCH_BYTES = 256 << 20
SPARE_FIRST_TOKENS = 256  # kept for cached prefixes, beyond one for each running sequence


def scratch_bytes(geometry: Geometry, context: int, itemsize: int) -> int:
    """Room to expand the longest sequence: all of a layer's KV heads if that is little, and one at the least."""
    head = context * (geometry.key_dim + geometry.value_dim) * itemsize
    return max(head, min(SCRATCH_BYTES, 8 * head * geometry.kv_heads))


def strip_count(context: int) -> int:
    return -(-context // PAGE) * (PAGE // STRIP)


def side_bytes(layers: Sequence[Geometry], sequences: int, window: int, context: int, itemsize: int) -> int:
    """Exact tokens, scratch space, statistics and one table of strips."""
    exact = sequences * (window + 1) + SPARE_FIRST_TOKENS
    each = sum(g.kv_heads * (exact * (g.key_dim + g.value_dim) * itemsize + 8 * g.key_dim) for g in layers)
    strips = 2 * strip_count(context) * max(g.key_dim for g in layers)
    return each + strips + max(scratch_bytes(g, context, itemsize) for g in layers)
