"""The fast kernels against the torch reference, on the queries, keys and values of a real model."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from spinkv import kernels, texts
from spinkv.kernels import reference
from spinkv.kv.geometry import Geometry
from spinkv.kv.rope import Rope
from spinkv.kv.scheme import Scheme
from spinkv.kv.statistics import KeyStatistics
from spinkv.measure import setting
from spinkv.measure.bare import BareLayer, worst_error

FORMAT = "spinkv-captured-1"
TOKENS, LAYERS, STEPS = 1024, 6, 8

Captured = dict[str, Tensor]  # "<layer>.queries", ".keys", ".values" and ".frequencies"


def capture(name: str, device: torch.device) -> Captured:
    """From layers spread over the model's depth, on the built-in story."""
    from spinkv.engines.hf import intercept, probe

    tokenizer, limit = setting.load_tokenizer(name)
    model = setting.load_model(name, device)
    profiles, seen = list(probe.profiles(model, calibrate=True).values()), []

    def observe(own: Any, module: Any, *args: Any, **options: Any) -> Any:
        seen.append([x[0].transpose(0, 1).to("cpu", torch.bfloat16).contiguous() for x in args[:3]])
        return own(module, *args, **options)

    ids = tokenizer.encode(texts.read("story"), truncation=True, max_length=min(TOKENS, limit))
    with torch.no_grad(), intercept.claim_all(observe):
        model.base_model(torch.tensor([ids], device=device), use_cache=False)
    found: Captured = {}
    for i in torch.linspace(0, len(seen) - 1, LAYERS).round().int().tolist():
        tensors = *seen[i], torch.tensor(profiles[i].statistics.rope.frequencies)
        found |= dict(
            zip((f"{i}.{part}" for part in ("queries", "keys", "values", "frequencies")), tensors, strict=True)
        )
    return found


def save(captured: Captured, path: Path) -> None:
    path.write_bytes(safetensors.torch.save(captured, {"format": FORMAT}))


def load(path: Path) -> Captured:
    try:
        with safetensors.safe_open(path, "pt") as file:
            if (file.metadata() or {}).get("format") == FORMAT:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or was not written by --save-tensors ({error})") from error
    raise ValueError(f"{path} was not written by --save-tensors")


def error(captured: Captured, scheme: Scheme, device: torch.device) -> float:
    """The worst of any head and token. Each side writes its own cache, and then decodes the last tokens."""
    worst = 0.0
    for layer in sorted({name.partition(".")[0] for name in captured}):
        q, k, v = (captured[f"{layer}.{part}"].to(device) for part in ("queries", "keys", "values"))
        geometry = Geometry(q.shape[1], k.shape[1], k.shape[2], v.shape[2], k.shape[2] ** -0.5)
        rope = Rope(geometry.key_dim, tuple(captured[f"{layer}.frequencies"].tolist()))
        statistics, past = KeyStatistics.measure(q, k, [rope]), len(k) - STEPS
        outs = q.new_empty(2, STEPS, 1, geometry.heads, geometry.value_dim)
        for backend, out in zip((kernels.choose(device.type), reference), outs, strict=True):
            bare = BareLayer(geometry, scheme, statistics, [len(k)], k.dtype)
            bare.fill(backend, [past], k[:past], v[:past])
            for i in range(past, len(k)):
                backend.attend(bare.cache, bare.step([i], [1]), q[i, None], k[i, None], v[i, None], out[i - past])
        worst = max(worst, worst_error(outs[0], outs[1]))
    return worst
