"""Measures one vLLM engine, in the process that `measure.serve` starts for it."""

import json
import platform
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm import LLM, EngineArgs, SamplingParams

from spinkv.engines.vllm import PREFIX, budget
from spinkv.kv.geometry import Geometry
from spinkv.kv.scheme import WINDOW
from spinkv.measure import serve, setting

WARM_STEPS, TIMED_STEPS = 8, 96
ROOM = 1024  # tokens that a request may generate; the first in a batch goes on while the others are read


def measure(job: dict[str, Any]) -> dict[str, Any]:
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16"}
    shape = EngineArgs(model=job["model"], **options).create_model_config()
    limit = min(shape.max_model_len, max(context for _, context in job["cases"]) + ROOM)
    side = _side_bytes(shape, job["sequences"], limit) if job["dtype"].startswith(PREFIX) else 0
    if side >= job["kv_bytes"]:
        raise ValueError(f"the exact tokens alone take {side / 2**30:.2f} GiB; raise --kv-gib or lower --sequences")
    engine = LLM(
        job["model"], **options, kv_cache_dtype=job["dtype"], kv_cache_memory_bytes=job["kv_bytes"] - side,
        max_model_len=limit, max_num_seqs=job["sequences"], enable_prefix_caching=False, enforce_eager=job["eager"],
        compilation_config={} if job["eager"] else {"max_cudagraph_capture_size": job["sequences"]},
    ).llm_engine  # fmt: skip
    pool = engine.vllm_config.cache_config.kv_cache_size_tokens
    result: dict[str, Any] = {"pool_tokens": pool, "side_bytes": side, "decode": {}, "prefill": {}, "batch": {}}

    _run(engine, 2, min(limit // 2, 2 * engine.vllm_config.scheduler_config.max_num_batched_tokens), 1)  # compiles
    for wanted, context in job["cases"]:
        length = min(context, limit - min(ROOM, limit // 2))
        most = min(job["sequences"], pool // min(limit, length + ROOM))
        case, batch = f"{wanted or 'full'}x{length}", wanted or most
        if not 0 < batch <= most:
            print(f"spinkv: Leaving out {case}, which does not fit", flush=True)
            continue
        print(f"spinkv: Timing {batch} x {length:,} tokens", flush=True)
        seconds, result["decode"][case] = _run(engine, batch, length, TIMED_STEPS)
        result["batch"][case] = batch
        if batch == 1:
            result["prefill"][str(length)] = length / seconds

    device = setting.pick_device(None)
    card = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else platform.node()
    machine: dict[str, Any] = setting.machine(device) | {"id": serve.fingerprint(str(card))}
    machine["versions"]["vllm"] = vllm.__version__
    return result | {"machine": machine}


def _side_bytes(shape: Any, sequences: int, context: int) -> int:
    heads, size = shape.get_total_num_kv_heads(), shape.get_head_size()
    count = shape.get_num_layers_by_block_type(vllm.config.ParallelConfig())
    return budget.side_bytes([Geometry(heads, heads, size, size, 1.0)] * count, sequences, WINDOW, context, 2)


def _run(engine: Any, batch: int, length: int, steps: int) -> tuple[float, float]:
    """Seconds until every request has a token, and then tokens a second over the whole batch."""
    shape = engine.model_config
    sampling = SamplingParams(temperature=0, max_tokens=shape.max_model_len - length, ignore_eos=True, detokenize=False)
    prompts = {f"{time.time_ns()}-{i}": random.choices(range(shape.get_vocab_size()), k=length) for i in range(batch)}
    done = dict.fromkeys(prompts, 0)

    def step() -> None:
        for result in engine.step():
            if result.finished:
                raise ValueError("a request ended before the timing did; lower --batch")
            done[result.request_id] = len(result.outputs[0].token_ids)

    start = time.perf_counter()
    for name, ids in prompts.items():
        engine.add_request(name, {"prompt_token_ids": ids}, sampling)
    while min(done.values()) < 1:
        step()
    seconds = time.perf_counter() - start
    while min(done.values()) < WARM_STEPS:
        step()
    start, before = time.perf_counter(), sum(done.values())
    for _ in range(steps):
        step()
    rate = (sum(done.values()) - before) / (time.perf_counter() - start)
    engine.abort_request(list(prompts))
    while engine.has_unfinished_requests():
        engine.step()
    return seconds, rate


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(sys.argv[1]))))
