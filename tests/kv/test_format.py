import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from spinkv.kernels import reference
from spinkv.kv import layout
from spinkv.kv.cache import layout_of
from spinkv.kv.geometry import Geometry
from spinkv.kv.rope import Rope
from spinkv.kv.scheme import BITS, parse
from spinkv.kv.statistics import KeyStatistics
from spinkv.measure.bare import BareLayer

FREQUENCIES = tuple(1e4 ** (-i / 8) for i in range(8))


@given(st.sampled_from(BITS), st.integers(1, 12), st.integers(1, 12))
def test_packing_wastes_no_bit(bits, rows, columns):
    codes = torch.randint(0, 2**bits, (2, 16 * rows, 16 * columns), dtype=torch.uint8)
    data = layout.pack(codes, bits)
    assert data.numel() * 8 == codes.numel() * bits
    assert torch.equal(layout.unpack(data, bits, 16 * rows, 16 * columns), codes)


@pytest.mark.parametrize(("scheme", "dim", "nbytes"), [("k4v4", 128, 132), ("k3v3", 128, 100), ("k3v2", 80, 54)])
def test_bytes_a_token(scheme, dim, nbytes):
    assert layout_of(dim, dim, parse(scheme)).block_bytes == layout.PAGE * nbytes


@pytest.mark.parametrize(
    ("scheme", "dim", "digest"), [("k4v3", 128, "5ca7134d43c3152a"), ("k2v8", 80, "7840941195fe6994")]
)
def test_version_1_pages_keep_their_bytes(scheme, dim, digest):
    geometry = Geometry(1, 1, dim, dim, 1.0)
    bare = BareLayer(geometry, parse(scheme), KeyStatistics.neutral(geometry, torch.device("cpu")), [64], torch.float32)
    keys, values = (torch.arange(2 * 64 * dim).square() % 1009 - 504.0).view(2, 64, 1, dim)
    bare.fill(reference, [64], keys, values)
    assert (layout.VERSION, hashlib.sha256(bare.cache.pages.numpy().tobytes()).hexdigest()[:16]) == (1, digest)


def test_a_strip_is_the_mean_of_its_waves():
    rope, starts = Rope(32, FREQUENCIES), torch.tensor([0, 48, 1_000_003])
    expected = rope.waves(starts[:, None] + torch.arange(layout.STRIP)).mean(1)
    torch.testing.assert_close(rope.strips(starts).float(), expected, atol=5e-4, rtol=0)


ROPES = [Rope(32), Rope(32, FREQUENCIES), Rope(32, FREQUENCIES, interleaved=True), Rope(32, FREQUENCIES * 2)]


@pytest.mark.parametrize("rope", ROPES)
def test_statistics_find_the_rope_and_the_mean(rope):
    mean = 3 * torch.randn(2, 32)
    keys = rope.turn(mean + torch.randn(2048, 2, 32), rope.waves(torch.arange(2048)[:, None]))
    keys[0] = 1000  # the sink
    found = KeyStatistics.measure(torch.randn(2048, 4, 32), keys, ROPES[1:])
    assert found.rope == rope
    torch.testing.assert_close(found.mean, mean, atol=0.1, rtol=0)


def test_balance_evens_out_keys_and_queries():
    queries, keys = torch.randn(4096, 2, 32), torch.randn(4096, 1, 32)
    queries[..., :16] *= 4
    keys[..., 16:] *= 4
    balance = KeyStatistics.measure(queries, keys).balance[0]
    assert (balance[:16].mean() / balance[16:].mean()).item() == pytest.approx(4, rel=0.05)


def test_with_positions_in_doubt_only_slow_pairs_stay_centred():
    known = KeyStatistics(Rope(32, FREQUENCIES), torch.ones(1, 32), torch.ones(1, 32))
    assert known.adrift(500).mean[0].tolist() == [0] * 6 + [1] * 2 + [0] * 6 + [1] * 18
