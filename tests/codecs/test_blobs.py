"""Names, headers, checksums and exact storage."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from spinkv import codecs
from spinkv.codecs import frame, workers

UNFITTED = [name for name in codecs.NAMES if name != "kvtc"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.int8, torch.uint8]


def bits(x):
    return x.cpu().contiguous().view(torch.uint8)


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(workers, "count", lambda: 2)


def test_names_and_options_are_checked_without_torch():
    code = "from spinkv import codecs; import sys; codecs.get('lbq', key_bits=3); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lbq5", {}, "did you mean 'lbq"),
        ("FP8", {}, "did you mean 'fp8'"),
        (None, {}, "unknown codec"),
        ("lbq", {"key_bit": 3}, "did you mean 'key_bits'"),
        ("fp8", {"step": 1}, "it takes none"),
        ("lbq", {"key_bits": 5}, "2, 3, 4 or 8"),
        ("lbq", {"value_bits": "4"}, "2, 3, 4 or 8"),
        ("lbq", {"outer_layers": "bf16"}, "'fp8' or 'same'"),
        ("kvtc", {"step": 0}, "from 0.05 to 4"),
        ("kvtc", {"step": float("nan")}, "from 0.05 to 4"),
        ("kvtc", {"basis": "basis.bin"}, "must be the bytes"),
        ("kvtc", {"basis": b"junk"}, "not a whole kvtc basis"),
    ],
)
def test_a_bad_name_or_option_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        codecs.get(name, **options)


@pytest.mark.parametrize(
    ("alias", "name"),
    [("zkv", "lossless"), ("turboquant4", "lbq4"), ("turboquant3", "lbq3"), ("oscar2", "lbq2"), ("lbq", "lbq4")],
)
def test_aliases_write_the_same_body(chunk, alias, name):
    kv = chunk()
    a, b = (codecs.get(x).encode(*kv)[codecs.HEADER_BYTES :] for x in (alias, name))
    assert a == b


@pytest.mark.parametrize("name", UNFITTED)
def test_the_header_alone_describes_a_blob(chunk, name):
    keys, values = chunk(value_dim=48, dtype=torch.float16)
    found = codecs.describe(codecs.get(name).encode(keys, values)[: codecs.HEADER_BYTES])
    assert (found.codec, found.lossless, found.basis) == (name, name in ("none", "lossless", "zkv"), None)
    assert (found.shapes, found.dtype) == ((keys.shape, values.shape), torch.float16)
    assert found.raw_bytes == keys.nbytes + values.nbytes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["none", "lossless"])
def test_exact_codecs_keep_every_bit_pattern(device, name, dtype):
    data = torch.randint(256, (2, 2, 9, 40 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    data = torch.cat([data, torch.ones(2, 2, 30, 40).to(dtype)], 2).to(device)  # so that the planes compress
    keys, values = data[..., :25], data[..., 25:]
    blob = codecs.get(name).encode(keys, values)
    assert (len(blob) < data.nbytes) == (name == "lossless")
    for got, expected in zip(codecs.decode(blob, device=device), (keys, values), strict=True):
        assert (got.dtype, got.device.type) == (dtype, device) and torch.equal(bits(got), bits(expected))


def test_lossless_takes_the_exponents_entropy_in_several_threads(chunk, two_threads):
    kv = chunk(4, 4, 300, 128)
    blob = codecs.get("lossless").encode(*kv)
    assert 2 * kv[0].nbytes / len(blob) > 1.46
    assert all(map(torch.equal, codecs.decode(blob), kv))


@given(st.binary(max_size=300), st.integers(1, 40), st.booleans())
def test_opaque_bytes_come_back_exactly(data, repeats, compress):
    data *= repeats
    blob = codecs.encode_bytes(data, compress)
    assert codecs.decode_bytes(blob) == data and len(blob) <= len(data) + codecs.HEADER_BYTES
    assert codecs.describe(blob).raw_bytes == len(data) and codecs.describe(blob).lossless


def test_opaque_bytes_compress_and_are_not_taken_for_kv(chunk):
    blob = codecs.encode_bytes(np.zeros((100, 100), np.float32).T, True)
    assert len(blob) < 400 and codecs.decode_bytes(blob) == bytes(40_000)
    with pytest.raises(ValueError, match="decode_bytes"):
        codecs.decode(blob)
    with pytest.raises(ValueError, match="holds keys and values"):
        codecs.decode_bytes(codecs.get("none").encode(*chunk()))


@pytest.mark.parametrize("name", ["none", "lossless", "fp8", "lbq4", "kvtc"])
def test_any_flipped_bit_or_changed_length_is_noticed(chunk, device, name):
    kv = chunk(1, 1, 40, 16)
    codec = codecs.get(name).fit([(*kv, 0)]) if name == "kvtc" else codecs.get(name)
    blob = codec.encode(*kv)
    assert codecs.describe(blob).codec == name
    damaged = [b"", blob[:50], blob[: codecs.HEADER_BYTES], blob[:-1], blob + b"\0", bytes(len(blob))]
    for at in [*range(codecs.HEADER_BYTES), *range(codecs.HEADER_BYTES, len(blob), 11), len(blob) - 1]:
        damaged.append(blob[:at] + bytes([blob[at] ^ 1 << at % 8]) + blob[at + 1 :])
    for bad in damaged:
        with pytest.raises(codecs.DamagedBlobError):
            codecs.decode(bad, codec.basis, device)


def test_swapped_pieces_of_a_long_body_are_noticed(two_threads):
    blob = codecs.encode_bytes(bytes(frame.PIECE) + b"\1" * frame.PIECE, False)
    with pytest.raises(codecs.DamagedBlobError):
        codecs.decode_bytes(blob[: codecs.HEADER_BYTES] + b"\1" * frame.PIECE + bytes(frame.PIECE))


def test_a_newer_format_is_not_mistaken_for_damage():
    blob = bytearray(codecs.encode_bytes(b"x", False))
    blob[4], end = 2, codecs.HEADER_BYTES - 8
    blob[end : end + 8] = xxhash.xxh3_64_intdigest(blob[:end]).to_bytes(8, "little")
    with pytest.raises(ValueError, match="upgrade spinkv") as raised:
        codecs.decode_bytes(blob)
    assert not isinstance(raised.value, codecs.DamagedBlobError)


@pytest.mark.parametrize("name", ["none", "fp8", "lbq3"])
def test_any_buffer_decodes_and_the_result_owns_its_memory(chunk, name):
    blob = codecs.get(name).encode(*chunk())
    expected, odd = codecs.decode(blob), bytearray(b"?" + blob)
    results = [codecs.decode(x) for x in (bytearray(blob), np.frombuffer(blob, np.uint8), memoryview(odd)[1:])]
    odd[:] = bytes(len(odd))
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, expected, strict=True))


def test_threads_share_a_codec(chunk, device, two_threads):
    codec, chunks = codecs.get("lbq4"), [[x.to(device) for x in chunk(8, 4, 256, 128)] for _ in range(4)]
    with ThreadPoolExecutor(3) as pool:
        blobs = list(pool.map(lambda kv: codec.encode(*kv), chunks))
        restored = list(pool.map(lambda blob: codecs.decode(blob, device=device)[0], blobs))
    assert blobs == [codec.encode(*kv) for kv in chunks]
    assert all(torch.equal(x, codecs.decode(blob, device=device)[0]) for x, blob in zip(restored, blobs, strict=True))


def test_work_is_done_when_the_pool_takes_none_and_errors_reach_the_caller(monkeypatch, two_threads):
    with pytest.raises(ZeroDivisionError):
        workers.each(lambda x: 1 / x, range(-9, 9))
    monkeypatch.setattr(workers, "_POOL", closed := ThreadPoolExecutor(1))
    closed.shutdown()
    assert workers.each(abs, range(-3, 0)) == [3, 2, 1]


def test_a_blob_is_sealed_while_the_helpers_are_busy(two_threads, monkeypatch):
    """Their cancelled jobs stay in the queue."""
    data, release = bytes(range(256)) * (frame.PIECE // 100), threading.Event()
    with ThreadPoolExecutor(1) as busy:
        monkeypatch.setattr(workers, "_POOL", busy)
        busy.submit(release.wait, 10)
        blob = frame.seal(frame.Header("none", frame.Method.RAW, "bytes", (1, 1, len(data), 1, 0)), data)
        release.set()
    assert codecs.decode_bytes(blob) == data


def test_bad_chunks_get_a_clear_error(chunk):
    (keys, values), encode = chunk(), codecs.get("lbq4").encode
    for arguments, message in [
        ((keys[0], values[0]), "layers, heads, tokens, dim"),
        ((keys, values[:, :, 1:]), "differ only in head size"),
        ((keys, values.float()), "differ only in head size"),
        ((keys.long(), values.long()), "floats or 8-bit"),
        ((keys, values, -1), "start must be"),
        ((keys, values, 0, torch.ones(17)), "at most 16 inverse frequencies"),
        ((keys, values, 0, [float("nan")]), "no frequency"),
        ((keys, values, 0, 10000.0), "inverse frequencies"),
    ]:
        with pytest.raises(ValueError, match=message):
            encode(*arguments)
    with pytest.raises(TypeError, match="torch tensor"):
        encode(keys.float().numpy(), values)
