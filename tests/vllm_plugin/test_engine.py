"""The real engine on tiny random models, against Transformers with no compression. On a card, graphs are on."""

import copy
import json
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from tiny import VOCABULARY, distance, exact, tiny, tokens

SHAPE = {"head_dim": 64, "hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.12}
ALL = {"logprobs": VOCABULARY, "ignore_eos": True}
# The models' logits are so small that the seed alone picks the tokens, so that two engines go on with the same text.
SEEDED = ALL | {"temperature": 2, "max_tokens": 70}
GREEDY = ALL | {"temperature": 0, "max_tokens": 24}
TIGHT = {"num_gpu_blocks_override": 13, "max_num_batched_tokens": 96}  # chunks, mixed batches and preemption
CLOSE = {"cpu": 0.03, "cuda": 0.06}  # of k8v8 to the exact logits; on a card, the model's own bfloat16 adds to it


def saved(folder, family="llama", **options):
    model = tiny(family, **SHAPE | options)
    last_norm = [x for name, x in model.base_model.named_children() if name.endswith(("norm", "ln_f"))][-1]
    last_norm.weight.data -= 1 - 2**-8
    model.get_input_embeddings().weight.data += 0.06 * torch.randn(model.config.hidden_size)  # gives the keys a mean
    model.save_pretrained(folder / "model")
    return model, folder / "model"


def workload(sampling):
    """Prompts of many lengths, of which some share a prefix, at once and in a later round."""
    shared = tokens(1, 140)[0].tolist()
    prompts = [shared + tokens(1, n)[0].tolist() for n in (1, 50)] + [
        tokens(1, n)[0].tolist() for n in (1, 17, 64, 230)
    ]
    later = [shared[:129], shared + tokens(1, 100)[0].tolist(), shared[:65]]
    return [{"prompts": some, "sampling": sampling} for some in (prompts, later[:1], later)]


def outputs(result):
    return [output for some in result["rounds"] for output in some["outputs"]]


def logits(output):
    x = torch.tensor([[step[str(token)] for token in range(VOCABULARY)] for step in output["logprobs"]])
    return x - x.mean(1, keepdim=True)


def losses(model, rounds, result):
    """Each request's distance from the uncompressed model, on the tokens that the engine chose."""
    found = []
    for prompt, output in zip((p for some in rounds for p in some["prompts"]), outputs(result), strict=True):
        x = exact(model, torch.tensor([prompt + output["tokens"][:-1]]))[0, len(prompt) - 1 :]
        found.append(distance(logits(output), x - x.mean(1, keepdim=True)))
    return torch.tensor(found)


def run(engine, path, dtype, rounds, /, **options):
    return engine(path, dtype, rounds, skip_tokenizer_init=True, **options)


def test_a_full_pool_with_chunks_hits_and_preemption(engine, device, tmp_path):
    (model, path), rounds = saved(tmp_path), workload(SEEDED)
    result = run(engine, path, "spin_k8v8", rounds, watch=True, **TIGHT)
    assert result["counters"]["vllm:num_preemptions"] > 0
    assert [output["cached"] for output in result["rounds"][2]["outputs"]] == [128, 128, 64]
    assert losses(model, rounds, result).max() < CLOSE[device]
    rows = [row for some in result["rounds"] for row in some["rows"] if row["size"]]
    assert all(row["first"] >= 0 and row["ring"] >= 0 for row in rows)
    assert sum(row["recent"] == max(0, row["past"] - 64) for row in rows) > len(rows) / 2


GEMMA = {"sliding_window": 100, "attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 64, "attention": "eager"}
LFM = {"layer_types": ["conv", "full_attention"], "hidden_size": 256, "conv_dim": 256, "block_dim": 256}
OSS = {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 2}
KINDS = {
    "16-bit layer": ("llama", {"num_hidden_layers": 3}, {"kv_cache_dtype_skip_layers": ["0"]}),
    "sliding window, soft cap and bits per layer": ("gemma2", GEMMA | {"num_hidden_layers": 3}, {"dtype": "bfloat16"}),
    "ALiBi": ("bloom", {"num_attention_heads": 2}, {}),
    "sinks and experts": ("gpt_oss", OSS, {"dtype": "bfloat16"}),
    "hybrid": ("lfm2", LFM | {"block_auto_adjust_ff_dim": False}, {"enable_prefix_caching": False}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_layer(engine, device, tmp_path, kind):
    family, shape, options = KINDS[kind]
    (model, path), rounds = saved(tmp_path, family, **shape), workload(SEEDED | {"max_tokens": 8})
    dtype, own = "spin_k8v8", {"window": 8}
    if "bits per layer" in kind:  # the layer that is left at 2 bits adds nothing to the output
        model.model.layers[2].self_attn.o_proj.weight.data.zero_()
        model.save_pretrained(path)
        (path / "bits.json").write_text('{"default": "k2v2", "layers": {"0": "k8v8", "1": "k8v8"}}')
        dtype, own = "spin_k2v2", own | {"scheme": str(path / "bits.json")}
    result = run(engine, path, dtype, rounds, max_num_batched_tokens=128, additional_config={"spinkv": own}, **options)
    assert losses(model, rounds, result).max() < CLOSE["cuda" if "dtype" in options else device]
    assert "the true gain is" in result["log"]
    assert not result["replaced"]  # a compiled graph would read the new buffers as if they were the old
    # On a card, this family's recurrent layers write no output in the start-up pass.
    assert result["turning"] == [0 if kind == "ALiBi" else 32] or (
        kind == "hybrid" and "found no key statistics" in result["log"]
    )


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculative_decoding(engine, device, tmp_path, method):
    (model, path), rounds = saved(tmp_path), workload(GREEDY)[:2]
    drafter = {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {"model": str(path)}
    speculative = {"method": method, "num_speculative_tokens": 3, **drafter}
    result = run(
        engine, path, "spin_k8v8", rounds, speculative_config=speculative, additional_config={"spinkv": {"window": 8}}
    )
    drafted, accepted = (result["counters"][f"vllm:spec_decode_num_{x}_tokens"] for x in ("draft", "accepted"))
    assert drafted > 30 and (accepted < drafted / 2 if method == "ngram" else accepted > drafted / 2)
    assert losses(model, rounds, result).max() < CLOSE[device]


def test_lora(engine, device, tmp_path):
    (model, path), rounds, adapter = (
        saved(tmp_path),
        workload(SEEDED | {"max_tokens": 20})[2:] * 2,
        tmp_path / "adapter",
    )
    tuned, weights = copy.deepcopy(model), {}
    for name, module in tuned.named_modules():
        if name.endswith(("k_proj", "v_proj")):
            a, b = 0.15 * torch.randn(8, module.in_features), 0.15 * torch.randn(module.out_features, 8)
            weights |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            module.weight.data += b @ a
    adapter.mkdir()
    safetensors.torch.save_file(weights, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(
        json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]})
    )
    rounds[1] = rounds[1] | {"adapters": [str(adapter), str(adapter), None]}
    result = run(engine, path, "spin_k8v8", rounds, enable_lora=True, max_lora_rank=8, dtype="bfloat16")
    base, adapted = losses(model, rounds, result), losses(tuned, rounds, result)
    assert max(*base[:3], *adapted[3:5], base[5]) < 1.5 * CLOSE["cuda"] and base[3:5].min() > 0.3


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks(engine, device, tmp_path, split):
    (model, path), rounds = saved(tmp_path), workload(SEEDED | {"max_tokens": 8})
    result = run(engine, path, "spin_k8v8", rounds, additional_config={"spinkv": {"window": 8}}, **{split: 2})
    assert losses(model, rounds, result).max() < CLOSE[device]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize(
    ("dtype", "other"), [("spin_k4v4", "reference"), ("spin_k3v3", "reference"), ("spin_k8v8", "auto")]
)
def test_the_tuned_kernel_agrees(engine, tmp_path, graphs, dtype, other):
    (model, path), rounds = saved(tmp_path, head_dim=128), workload(SEEDED)
    tuned = run(engine, path, dtype, rounds, enforce_eager=not graphs, **TIGHT)
    variables = {"SPINKV_KERNELS": "reference"}
    twin = run(
        engine,
        path,
        dtype if other == "reference" else other,
        rounds,
        variables=variables,
        enforce_eager=True,
        block_size=64,
        **TIGHT,
    )
    assert min(result["counters"]["vllm:num_preemptions"] for result in (tuned, twin)) > 0
    pairs = [(a, b) for a, b in zip(outputs(tuned), outputs(twin), strict=True) if a["tokens"] == b["tokens"]]
    apart = torch.tensor([distance(logits(a), logits(b)) for a, b in pairs])
    loss, twin_loss = losses(model, rounds, tuned), losses(model, rounds, twin)
    print(f"{dtype}: {apart.mean():.4f} from {other}; losses {loss.mean():.4f} and {twin_loss.mean():.4f}")
    assert len(pairs) >= 7 and tuned["turning"] == [64]
    if other == "auto":
        assert apart.max() < CLOSE["cuda"]
    else:  # rounding in one layer changes some codes in the next, so the two cannot agree to the last digits
        assert apart.mean() < twin_loss.mean() / 2 and loss.mean() == pytest.approx(twin_loss.mean(), rel=0.1)


@pytest.mark.parametrize("device", ["cpu"])
def test_the_pool_is_smaller_per_token_and_other_dtypes_are_untouched(engine, tmp_path):
    (_, path), rounds = saved(tmp_path, head_dim=128), workload(GREEDY | {"max_tokens": 2})[1:2]
    plain, packed = (run(engine, path, dtype, rounds) for dtype in ("auto", "spin_k3v3"))
    assert not plain["slot_taken"] and "spinkv k" not in plain["log"]
    assert packed["pool_tokens"] / plain["pool_tokens"] == pytest.approx(2 * 5.12, rel=0.01)  # against float32
    lines = re.findall(
        r"spinkv k3v3: 400 bytes per token, against 2,048 in 16 bits.* true gain is (\S+)x", packed["log"]
    )
    assert len(lines) == 1 and 2 < float(lines[0]) < 5.12


@pytest.mark.parametrize("device", ["cpu"])
def test_bench_serve_counts_the_side_buffers(environment, tmp_path):
    _, path = saved(tmp_path, head_dim=128)
    options = ["--engine=k3v3", "--eager", "--kv-gib=0.0625", "--sequences=2", "--context=64", "--batch=1", "--json"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "spinkv", "bench", "serve", path, *options], env=environment
    )
    result = json.loads(printed)["engines"]["k3v3"]
    assert result["side_bytes"] > (2 * 64 + 256) * 2048 and result["batch"] == {"1x64": 1}
    assert result["pool_tokens"] * 400 + result["side_bytes"] == pytest.approx(64 << 20, rel=0.001)
