"""`spinkv bench serve`: the pool and the speed of a real vLLM engine, for one KV cache dtype after another."""

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from spinkv.kv.scheme import PAGED

FORMAT = "spinkv-serve-1"
ENGINES = {"bf16": "auto", "fp8": "fp8", "turboquant": "turboquant_4bit_nc"} | {name: f"spin_{name}" for name in PAGED}
BASELINE = "bf16"
LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256,
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "rope_theta": 500000.0, "max_position_embeddings": 1 << 20,
}  # fmt: skip
FULL = 0  # as a batch: as many requests as the pool holds
CASES = [(1, 32768), (8, 32768), (1, 131072), (FULL, 32768), (32, 1024)]


@dataclass(frozen=True)
class Setup:
    model: str | None  # None for the shape of Llama-3-8B; weights are always random
    kv_bytes: int  # for the pool and spinkv's side buffers together
    sequences: int
    eager: bool


def run(setup: Setup, engines: Sequence[str], cases: Sequence[tuple[int, int]], progress: Any) -> dict[str, Any]:
    if unknown := [name for name in engines if name not in ENGINES]:
        raise ValueError(f"unknown engine {unknown[0]!r}; the choices are {', '.join(ENGINES)}")
    if not importlib.util.find_spec("vllm"):
        raise ValueError("this benchmark needs vLLM; run: pip install 'vllm==0.35.*'")
    reports: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(LLAMA_3_8B))
        for engine in engines:
            progress(f"Starting {engine}")
            job = asdict(setup) | {"model": setup.model or name, "dtype": ENGINES[engine], "cases": list(cases)}
            try:
                result = _in_own_process(job, folder, progress)
            except ValueError as error:  # such as fp8 on a card without it; the other engines' figures still stand
                if engine == engines[-1] and not reports:
                    raise
                progress(f"Leaving out {engine}: {error}")
                continue
            machine = result.pop("machine")
            reports.append({"format": FORMAT, "machine": machine, "setup": asdict(setup), "engines": {engine: result}})
    return merge(reports)


def load(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error})") from error
    if (
        not isinstance(report, dict)
        or report.get("format") != FORMAT
        or {"machine", "setup", "engines"} - report.keys()
    ):
        raise ValueError(f"{path} was not written by spinkv bench serve --json")
    return report


def merge(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Joins runs from one machine, and works out each figure's ratio to the baseline's. Later runs win."""
    engines: dict[str, dict[str, Any]] = {}
    for report in reports:
        for part in ("machine", "setup"):
            if report[part] != reports[0][part]:
                raise ValueError(
                    f"runs with a different {part} cannot be compared: {reports[0][part]} and {report[part]}"
                )
        for name, result in report["engines"].items():
            old = engines.get(name, {})
            engines[name] = result | {kind: old.get(kind, {}) | result[kind] for kind in ("decode", "prefill", "batch")}
    if base := engines.get(BASELINE):
        for result in engines.values():
            result["against_bf16"] = {"pool_tokens": result["pool_tokens"] / base["pool_tokens"]} | {
                kind: {case: rate / base[kind][case] for case, rate in result[kind].items() if case in base[kind]}
                for kind in ("decode", "prefill")
            }
    return reports[0] | {"engines": engines}


def fingerprint(identity: str) -> str:
    """Tells machines apart without naming them."""
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _in_own_process(job: dict[str, Any], folder: Path, progress: Any) -> dict[str, Any]:
    """An engine gives its memory back only when its process ends."""
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [sys.executable, "-m", "spinkv.measure.serve_engine", json.dumps(job), str(folder / "result.json")]
    with subprocess.Popen(
        command, env=os.environ | quiet, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        lines = []
        for line in process.stdout or ():
            lines.append(line)
            if "spinkv: " in line:
                progress(line.partition("spinkv: ")[2].strip())
    if process.returncode:
        with tempfile.NamedTemporaryFile(
            "w", prefix="spinkv-serve-", suffix=".log", delete=False, encoding="utf-8"
        ) as log:
            log.writelines(lines)
        cause = next((line for line in reversed(lines) if "Error: " in line), f"exit status {process.returncode}")
        raise ValueError(f"the engine for {job['dtype']} failed ({cause.strip()}); its log is {log.name}")
    return dict(json.loads((folder / "result.json").read_text()))
