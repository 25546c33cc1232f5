"""SmolLM2-135M-Instruct in the real engine on a CPU, against SpinCache."""

import importlib.util
import socket
import subprocess
import sys
import time

import pytest
import torch
from tiny import SMOL, exact, feed
from transformers import AutoModelForCausalLM, AutoTokenizer

from spinkv import SpinCache, texts

if not importlib.util.find_spec("vllm"):  # before the model is loaded
    pytest.skip("needs vLLM; .ci/run installs it for a CPU", allow_module_level=True)
pytestmark = [pytest.mark.hub, pytest.mark.parametrize("device", ["cpu"])]
CHUNK, LENGTH, HIT, TOP = 32, 384, 192, 20
POOL = 64 << 20


@pytest.fixture(scope="module")
def smol():
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(SMOL)(texts.read("story"), return_tensors="pt").input_ids[:, :LENGTH]
    truth = exact(model, ids)[0].log_softmax(-1)
    ours = {w: feed(model, ids, SpinCache(model, "k3v3", window=w), CHUNK)[0].log_softmax(-1) for w in (0, 64)}
    return ids[0].tolist(), truth, ours


def loss(truth, steps, begin, other=None):
    """The engine's KL, or `other`'s, over the tokens that the engine reported and the rest as one."""
    total = 0.0
    for index, step in enumerate(steps, begin):
        some = [int(token) for token in step]
        p, q = (
            truth[index, some].double().exp(),
            torch.tensor(list(step.values())) if other is None else other[index, some],
        )
        p, q = (torch.cat([x, (1 - x.sum()).clamp_min(1e-6)[None]]) for x in (p, q.double().exp()))
        total += (p * (p / q).log()).sum().item()
    return total / len(steps)


def test_llm_loses_no_more_than_spincache_before_and_after_a_prefix_hit(engine, smol):
    ids, truth, ours = smol
    whole = {"prompts": [ids], "sampling": {"max_tokens": 1, "prompt_logprobs": TOP}}
    # Each of these hits the first HIT tokens and then reads one, two or three chunks, with a window that starts empty.
    ends = range(HIT + 3, HIT + 64, 8)
    hits = [{"prompts": [ids[:end]], "sampling": {"max_tokens": 1, "logprobs": TOP}} for end in ends]
    result = engine(
        SMOL,
        "spin_k3v3",
        [whole, *hits],
        watch=True,
        max_model_len=2048,
        max_num_batched_tokens=CHUNK,
        kv_cache_memory_bytes=POOL,
    )
    assert result["turning"] == [32]
    first, *later = result["rounds"]
    steps = first["outputs"][0]["prompt_logprobs"][1:]
    assert 0 < loss(truth, steps, 0) < 1.25 * loss(truth, steps, 0, ours[64])

    assert all(some["outputs"][0]["cached"] == HIT for some in later)
    assert all(row["first"] >= 0 for some in later for row in some["rows"])
    after = [(some["outputs"][0]["logprobs"], end - 1) for some, end in zip(later, ends, strict=True)]
    got, bare = (sum(loss(truth, *one, other) for one in after) for other in (None, ours[0]))
    print(f"after a hit: {got / len(after):.4f}, and with no window {bare / len(after):.4f}")
    assert got <= bare


def test_vllm_serve_answers_an_openai_client(environment, smol, tmp_path):
    import openai

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--kv-cache-dtype spin_k3v3 --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-num-seqs 4"
    )
    flags += f" --max-model-len 2048 --max-num-batched-tokens {CHUNK} --kv-cache-memory-bytes {POOL}"
    flags += " --enable-prompt-tokens-details"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", SMOL, *flags.split()]
    client, log = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0), tmp_path / "log"
    with log.open("w") as sink, subprocess.Popen(command, env=environment, stdout=sink, stderr=sink) as server:
        try:
            deadline = time.monotonic() + 600
            while "startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
                time.sleep(1)
            ids, truth, ours = smol
            scored = client.completions.create(
                model=SMOL, prompt=ids, max_tokens=1, extra_body={"prompt_logprobs": TOP}
            )
            question = [{"role": "user", "content": texts.read("story")[:1500] + "\n\nWhat was the name of the goat?"}]
            answers = [
                client.chat.completions.create(model=SMOL, messages=question, temperature=0, max_tokens=14)
                for _ in range(2)
            ]
        finally:
            server.terminate()
    steps = [{token: x["logprob"] for token, x in step.items()} for step in scored.choices[0].prompt_logprobs[1:]]
    assert 0 < loss(truth, steps, 0) < 1.25 * loss(truth, steps, 0, ours[64])
    assert all("Marmalade" in answer.choices[0].message.content for answer in answers)
    assert answers[1].usage.prompt_tokens_details.cached_tokens >= 320
    assert log.read_text().count("spinkv k3v3: 4,680 bytes per token") == 1
