import hashlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from spinkv import Quantizer
from spinkv.quant.codebook import lloyd_max
from spinkv.quant.packing import pack, unpack
from spinkv.quant.rotation import Rotation

MSE = {1: 0.3634, 2: 0.1175, 3: 0.0345, 4: 0.0095}
PRODUCT = {1: 1.571, 2: 0.571, 3: 0.185, 4: 0.054}


def unit(count, dim, device="cpu"):
    return torch.nn.functional.normalize(torch.randn(count, dim, device=device), dim=-1)


def one_hot(count, dim, device="cpu"):
    return torch.zeros(count, dim, device=device).scatter(1, torch.randperm(dim, device=device)[:count, None], 1.0)


def squared_error(quantizer, x):
    return (quantizer.decode(quantizer.encode(x)) - x).square().sum(-1).mean().item()


@pytest.mark.parametrize("dim", [128, 130, 192, 1032, 1531, 16384])
@pytest.mark.parametrize("vectors", [unit, one_hot])
def test_distortion_meets_the_table(dim, vectors, device):
    x = vectors(min(128, 2**17 // dim), dim, device)
    for bits, table in MSE.items():
        error = sum(squared_error(Quantizer(dim, bits, seed=seed), x) for seed in range(6)) / 6
        assert 4.0**-bits < error < 1.03 * table


@pytest.mark.parametrize("bits", range(5, 9))
def test_many_bits_stay_near_the_lower_bound(bits):
    assert 4.0**-bits < squared_error(Quantizer(256, bits), unit(500, 256)) < 2.72 * 4.0**-bits


@pytest.mark.parametrize("bits", PRODUCT)
@pytest.mark.parametrize("vectors", [unit, one_hot])
def test_inner_products_meet_the_table(bits, vectors, device):
    x, queries, quantizer = vectors(128, 128, device), unit(200, 128, device), Quantizer(128, bits, "prod")
    assert 128 * (quantizer.inner(queries, quantizer.encode(x)) - queries @ x.T).square().mean() < 1.03 * PRODUCT[bits]


@pytest.mark.parametrize(
    ("mode", "bits", "gain"), [("mse", 1, 2 / math.pi), ("prod", 1, 1), ("prod", 2.5, 1), ("unbiased", 1, 1)]
)
def test_bias(mode, bits, gain):
    x, quantizer = unit(1000, 128), Quantizer(128, bits, mode)
    assert quantizer.inner(x, quantizer.encode(x)).diagonal().mean().item() == pytest.approx(gain, abs=0.005)


@pytest.mark.parametrize(
    ("bits", "mode", "nbytes"),
    [
        (1, "mse", 20),
        (3, "mse", 52),
        (7, "unbiased", 116),
        (3, "prod", 56),
        (2.5, "mse", 48),
        (3.5, "mse", 64),
        (2, "group", 48),
        (4, "group", 80),
    ],
)
def test_size_shape_and_inner(bits, mode, nbytes, device):
    quantizer, x = Quantizer(128, bits, mode), torch.randn(3, 5, 128, device=device)
    codes, queries = quantizer.encode(x), torch.randn(2, 128, device=device)
    assert codes.nbytes == 15 * nbytes
    expected = torch.einsum("qd,abd->qab", queries, quantizer.decode(codes))
    torch.testing.assert_close(quantizer.inner(queries, codes), expected, atol=1e-3, rtol=1e-4)
    for shape in [(128,), (0, 128)]:
        decoded = quantizer.decode(quantizer.encode(torch.randn(shape, dtype=torch.float16, device=device)))
        assert (decoded.shape, decoded.dtype, decoded.device) == (shape, torch.float16, x.device)


def test_outliers_get_the_extra_bit():
    loud, x = list(range(1, 128, 4)), torch.randn(2000, 128)
    x[:, loud] *= 10
    quantizer = Quantizer(128, 2, outliers=loud)
    errors = (quantizer.decode(quantizer.encode(x)) - x).square().mean(0) / x.square().mean(0)
    assert errors[loud].mean() < MSE[3] < 0.1 < errors[::4].mean() < MSE[2]
    assert quantizer.encode(x).nbytes == 2000 * (36 + 8)
    assert squared_error(Quantizer(16, 3, outliers=[5]), unit(500, 16)) < MSE[3]


@pytest.mark.parametrize("bits", [2, 4])
def test_groups_are_within_half_a_step(bits):
    x, quantizer = torch.randn(200, 80) + 3, Quantizer(80, bits, "group")
    for got, group in zip(quantizer.decode(quantizer.encode(x)).split(32, 1), x.split(32, 1), strict=True):
        assert ((got - group).abs().amax(1) <= 0.52 * (group.amax(1) - group.amin(1)) / (2**bits - 1)).all()


@pytest.mark.parametrize("mode", ["mse", "prod", "unbiased", "group"])
def test_zero_huge_and_tiny_vectors(mode):
    quantizer, x = Quantizer(96, 4, mode), unit(20, 96)
    plain = quantizer.decode(quantizer.encode(x))
    for power in (100, -100):
        torch.testing.assert_close(quantizer.decode(quantizer.encode(x * 2.0**power)) / 2.0**power, plain)
    assert not quantizer.decode(quantizer.encode(x * 0)).any()
    assert quantizer.decode(quantizer.encode(x.sign().half() * 65504)).isfinite().all()


@given(st.integers(16, 3000), st.integers(0, 2**64))
def test_rotations_are_orthogonal(dim, seed):
    rotation, x = Rotation(dim, seed), unit(4, dim)
    y = rotation.apply(x)
    torch.testing.assert_close(y @ y.T, x @ x.T, atol=1e-5, rtol=0)
    torch.testing.assert_close(rotation.undo(y), x, atol=1e-5, rtol=0)


@given(st.integers(1, 8), st.integers(1, 70))
def test_packing_is_a_plain_bit_stream(bits, count):
    codes = torch.randint(0, 2**bits, (count,), dtype=torch.uint8)
    stream = sum(code << bits * i for i, code in enumerate(codes.tolist()))
    assert bytes(pack(codes, bits).tolist()) == stream.to_bytes(-(-count * bits // 8), "little")
    assert torch.equal(unpack(pack(codes, bits), bits, count), codes)


def test_codebooks_have_their_known_values():
    assert lloyd_max(3, 2) == pytest.approx([x * math.sqrt(3) for x in (-0.75, -0.25, 0.25, 0.75)])  # uniform
    assert lloyd_max(16384, 2)[2:] == pytest.approx([0.4528, 1.5104], abs=2e-4)  # Gaussian


@pytest.mark.parametrize(
    ("dim", "digest"), [(128, "12ba91bed7d70f8e"), (80, "bb37a063ad7c584f"), (1032, "daa9f57a4c2f0259")]
)
def test_a_seed_gives_the_same_codes_everywhere(dim, digest, device):
    x = torch.arange(dim, device=device).square() % 17 - 8.5
    data, _ = Quantizer(dim, 3, seed=7).encode(x)._runs[0]
    assert hashlib.sha256(data.cpu().numpy().tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((15, 4), "16 to 16384"),
        ((16385, 4), "16 to 16384"),
        ((64, 9), "1 to 8"),
        ((64, 2.25), "with a half"),
        ((64, 4, "best"), "mse, prod, unbiased, group"),
        ((64, 3, "group"), "2 or 4 bits"),
        ((64, 2, "mse", 0, [64]), "0 to 63"),
        ((64, 2, "mse", 0, [1, 1]), "distinct"),
        ((64, 2.5, "mse", 0, [1]), "needs 32 outliers"),
        ((64, 8, "mse", 0, [1]), "7 or less"),
    ],
)
def test_bad_settings(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Quantizer(*arguments)


def test_bad_input():
    quantizer = Quantizer(64, 4)
    with pytest.raises(ValueError, match=r"\[\.\.\., 64\], not \[2, 32\]"):
        quantizer.encode(torch.ones(2, 32))
    with pytest.raises(ValueError, match="NaN"):
        quantizer.encode(torch.full((64,), torch.nan))
    with pytest.raises(TypeError, match="floating-point"):
        quantizer.encode(torch.ones(64, dtype=torch.long))
    with pytest.raises(ValueError, match="need a quantizer with"):
        Quantizer(64, 4, seed=1).decode(quantizer.encode(torch.ones(64)))
