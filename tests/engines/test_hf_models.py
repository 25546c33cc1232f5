"""Model families: those that work, and those that are refused."""

import pytest
import torch
import transformers
from tiny import SMOL, distance, exact, feed, tiny, tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

from spinkv import SpinCache, texts
from spinkv.measure.generate import divergence

STEPS = [90, 1, 16, 70, 5, 1, 1]
LAYERS = ["sliding_attention", "full_attention"]
FAMILIES = {
    "llama": {"head_dim": 80, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 40},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "phi": {"partial_rotary_factor": 0.5, "head_dim": 16},
    "cohere": {"head_dim": 16},
    "gemma2": {"sliding_window": 40, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16, "attention": "eager"},
    "gemma3_text": {"sliding_window": 40, "layer_types": LAYERS, "query_pre_attn_scalar": 16},
    "gpt_oss": {"sliding_window": 8, "layer_types": LAYERS, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"], "num_experts": 2, "num_experts_per_tok": 2,
        "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "linear_key_head_dim": 16,
        "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    },
}  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
def test_eight_bits_are_close_to_exact(family):
    model, ids = tiny(family, **FAMILIES[family]), tokens(2, sum(STEPS))
    assert 0 < distance(feed(model, ids, SpinCache(model, "k8v8", window=2), STEPS), exact(model, ids)) < 0.02


def test_a_sliding_layer_stays_bounded_and_refuses_a_crop_past_what_it_holds():
    model, ids = tiny("mistral", sliding_window=100), tokens(1, 1200)
    cache = SpinCache(model, "k8v8", probe=False, window=2)
    feed(model, ids[:, :500], cache, 500)
    before = cache.nbytes
    feed(model, ids[:, 500:1190], cache, 10)
    assert cache.nbytes < 1.4 * before < 1.4 * 2 * 5 * 64 * 2 * 68
    with pytest.raises(ValueError, match="no longer holds"):
        cache.crop(-400)
    cache.crop(-64)
    assert distance(feed(model, ids[:, 1126:], cache, 16), exact(model, ids)[:, 1126:]) < 0.03


def refused():
    small = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    yield (
        "cross-attention",
        transformers.T5ForConditionalGeneration(
            transformers.T5Config(num_heads=2, num_layers=1, d_model=16, d_kv=8, d_ff=8, vocab_size=32)
        ),
    )
    yield "not supported", transformers.BertForMaskedLM(transformers.BertConfig(**small, intermediate_size=8))
    yield "no attention layer", transformers.MambaForCausalLM(transformers.MambaConfig(**small))
    yield "head sizes up to 512", tiny(head_dim=1024, num_hidden_layers=1)
    yield "no kernels for 'meta'", tiny().to("meta")


def test_other_models_are_refused_with_the_cause():
    for cause, model in refused():
        with pytest.raises(ValueError, match=f"{cause}.*Llama"):
            SpinCache(model, probe=False)


@pytest.mark.parametrize("family", ["deepseek_v3", "bloom", "gpt_neo", "mpt", "falcon", "gptj", "opt", "gpt_neox"])
def test_any_other_family_is_right_or_refused(family):
    options = {
        "deepseek_v3": {
            "num_key_value_heads": 4,
            "head_dim": 16,
            "qk_rope_head_dim": 16,
            "kv_lora_rank": 16,
            "q_lora_rank": 16,
        },
        "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 16},
        "gptj": {"rotary_dim": 8},
        "opt": {"word_embed_proj_dim": 64, "ffn_dim": 64},
    }.get(family, {})
    shape = {
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = transformers.AutoConfig.for_model(family, **shape, initializer_range=0.2, **options)
    model, ids = AutoModelForCausalLM.from_config(config).eval(), tokens(1, sum(STEPS))
    expected = exact(model, ids)
    try:
        cache = SpinCache(model, "k8v8", window=2)
    except ValueError as error:
        assert f"{type(model).__name__} is not supported: " in str(error)
    else:
        assert distance(feed(model, ids, cache, STEPS), expected) < 0.02


def test_bad_arguments_name_the_choices():
    model = tiny()
    with pytest.raises(ValueError, match=r"unknown scheme 'k5v3'.*k3v3.*paper-2\.5.*qjl-k3v2"):
        SpinCache(model, "k5v3")
    with pytest.raises(ValueError, match="window must be"):
        SpinCache(model, window=-1)
    with pytest.raises(TypeError, match="loaded Transformers model"):
        SpinCache(model.config)


def test_bad_steps_are_refused_and_lose_nothing():
    model, ids = tiny(), tokens(2, 31)
    cache = SpinCache(model)
    feed(model, ids[:, :30], cache, 30)
    hiding = torch.ones(2, 31).index_fill(1, torch.tensor([7]), 0)
    for cause, call in {
        "batch of 2": lambda: model(tokens(3, 1), past_key_values=cache),
        "keys of": lambda: tiny(head_dim=16)(ids[:, 30:], past_key_values=cache),
        "padding differs": lambda: model(ids[:, 30:], attention_mask=hiding, past_key_values=cache),
        "more than causality": lambda: model(
            ids[:, 30:], attention_mask=-torch.rand(2, 1, 1, 31), past_key_values=cache
        ),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
    assert distance(feed(model, ids[:, 30:], cache, 1), exact(model, ids)[:, 30:]) < 1e-4


def test_a_cache_that_was_interrupted_says_so():
    model, ids = tiny(), tokens(1, 10)
    cache = SpinCache(model)
    hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        feed(model, ids, cache, 10)
    hook.remove()
    with pytest.raises(RuntimeError, match="stopped half way"):
        feed(model, ids, cache, 10)
    cache.reset()
    assert distance(feed(model, ids, cache, 10), exact(model, ids)) < 1e-4


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "limits"),
    [(SMOL, {"k4v4": 0.004, "k3v3": 0.014, "k3v2": 0.025}), ("openai-community/gpt2", {"k3v3": 0.014})],
)
def test_real_models_lose_little(name, limits):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(texts.read("story"), return_tensors="pt").input_ids[:, :640]
    caches = {scheme: SpinCache(model, scheme) for scheme in limits}
    losses = divergence(model, ids, caches | {"paper": SpinCache(model, "k3v3", probe=False)})
    assert all(0 < losses[scheme] < limit for scheme, limit in limits.items()), losses
    assert losses["paper"] > 1.2 * losses["k3v3"]


@pytest.mark.hub
def test_pipeline_with_sampling_and_a_streamer(capsys):
    model, tokenizer = tiny(vocab_size=49152), AutoTokenizer.from_pretrained(SMOL)
    pipeline, results = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu"), []
    for cache in (SpinCache(model, probe=False), transformers.DynamicCache(config=model.config)):
        torch.manual_seed(0)
        streamer = transformers.TextStreamer(tokenizer)
        text = pipeline("The goat", past_key_values=cache, streamer=streamer, do_sample=True, max_new_tokens=8)
        results.append((text, capsys.readouterr().out, cache.get_seq_length()))
    assert results[0] == results[1] and results[0][2] > 8
