"""What every blob has: a header that says what it holds, and checksums of the header and of the body."""

import enum
import io
import math
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from spinkv.codecs import workers

if TYPE_CHECKING:
    import torch

Buffer = Any  # bytes, or anything else with the buffer protocol
MAGIC, VERSION = b"SPKV", 1
PIECE = 1 << 21  # the body is hashed in pieces of this size, so that threads can share the work
ITEM_BYTES = {
    "bytes": 1, "bfloat16": 2, "float16": 2, "float32": 4, "float64": 8, "uint8": 1, "int8": 1, "float8_e4m3fn": 1,
    "float8_e5m2": 1, "float8_e4m3fnuz": 1, "float8_e5m2fnuz": 1,
}  # fmt: skip
_ELEMENTS = list(ITEM_BYTES)  # a blob holds the index
_FIELDS = struct.Struct("<4sBBB12s5Q2BH4?16sQQ21x")
_SUM = struct.Struct("<Q")
HEADER_BYTES = _FIELDS.size + _SUM.size


class DamagedBlobError(ValueError):
    """The bytes are not a blob, or not the ones that were written."""


class Method(enum.IntEnum):
    RAW = 0
    PLANES = 1
    QUANTIZED = 2
    TRANSFORM = 3


@dataclass(frozen=True)
class Header:
    codec: str
    method: Method
    element: str
    sizes: tuple[int, ...]  # layers, heads, tokens, key dim, value dim; opaque bytes are that many tokens of one key
    bits: tuple[int, int] = (0, 0)  # of keys and of values; 8 is fp8
    turning: int = 0  # pairs of key channels that RoPE turns
    interleaved: bool = False
    sink: bool = False  # the first token is held exactly
    centred: bool = False  # each head has side vectors
    outer: bool = False  # the first and the last layer are in fp8
    basis: str | None = None

    @property
    def lossless(self) -> bool:
        return self.method in (Method.RAW, Method.PLANES)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the keys and of the values. Opaque bytes have none."""
        return () if self.element == "bytes" else tuple((*self.sizes[:3], dim) for dim in self.sizes[3:])

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return torch.uint8 if self.element == "bytes" else getattr(torch, self.element)

    @property
    def raw_bytes(self) -> int:
        return math.prod(self.sizes[:3]) * sum(self.sizes[3:]) * ITEM_BYTES[self.element]


def seal(header: Header, body: Buffer) -> bytes:
    """The body is copied with the GIL released. A `join` would hold it, and so stall an engine's own thread."""
    h, body = header, flat(body)
    blob = io.BytesIO(bytes(HEADER_BYTES + len(body)))  # lends its bytes for writing, and hands them over with no copy
    checksum = _checksum(body, np.frombuffer(blob.getbuffer(), np.uint8)[HEADER_BYTES:])
    fields = _FIELDS.pack(
        MAGIC, VERSION, h.method, _ELEMENTS.index(h.element), h.codec.encode(), *h.sizes, *h.bits, h.turning,
        h.interleaved, h.sink, h.centred, h.outer, bytes.fromhex(h.basis or ""), len(body), checksum,
    )  # fmt: skip
    blob.getbuffer()[:HEADER_BYTES] = fields + _SUM.pack(xxhash.xxh3_64_intdigest(fields))
    return blob.getvalue()


def describe(blob: Buffer) -> Header:
    """What a blob holds. Only its first `HEADER_BYTES` are read and checked."""
    return _parse(flat(blob))[0]


def unseal(blob: Buffer, copy: Buffer | None = None) -> tuple[Header, memoryview]:
    """The header and the checked body. With `copy`, the body is moved there in the same pass."""
    data = flat(blob)
    header, length, checksum = _parse(data)
    body = data[HEADER_BYTES:]
    if len(body) != length:
        raise DamagedBlobError(f"the blob has {len(data):,} bytes, and its header says {HEADER_BYTES + length:,}")
    if _checksum(body, copy) != checksum:
        raise DamagedBlobError("the blob's body does not match its checksum")
    return header, body


def basis_hash(basis: Buffer) -> str:
    """The name by which blobs refer to a kvtc basis: 32 hex digits."""
    return xxhash.xxh3_128(flat(basis)).hexdigest()


def flat(data: Buffer) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def _parse(data: memoryview) -> tuple[Header, int, int]:
    if len(data) < HEADER_BYTES or data[: len(MAGIC)] != MAGIC:
        raise DamagedBlobError("these bytes do not begin with the header of a spinkv blob")
    if _SUM.unpack_from(data, _FIELDS.size)[0] != xxhash.xxh3_64_intdigest(data[: _FIELDS.size]):
        raise DamagedBlobError("the blob's header does not match its checksum")
    _, version, method, element, name, *numbers, basis, length, checksum = _FIELDS.unpack_from(data)
    if version != VERSION:
        raise ValueError(f"the blob has format version {version}, and this spinkv reads {VERSION}; upgrade spinkv")
    key_bits, value_bits, turning, interleaved, sink, centred, outer = numbers[5:]
    header = Header(
        name.rstrip(b"\0").decode(), Method(method), _ELEMENTS[element], tuple(numbers[:5]), (key_bits, value_bits),
        turning, interleaved, sink, centred, outer, basis.hex() if method == Method.TRANSFORM else None,
    )  # fmt: skip
    return header, length, checksum


def _checksum(body: memoryview, copy: Buffer | None = None) -> int:
    def digest(at: int) -> bytes:
        piece, state = body[at : at + PIECE], xxhash.xxh3_64()
        if copy is not None:
            copy[at : at + len(piece)] = piece
        state.update(piece)  # releases the GIL, as the one-call functions of older versions do not
        return state.digest()

    return xxhash.xxh3_64_intdigest(b"".join(workers.each(digest, range(0, len(body), PIECE))))
