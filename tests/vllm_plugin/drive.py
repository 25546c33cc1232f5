"""Runs rounds of prompts through one real engine, for forks.py."""

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class Engine:
    def run(self, options, job):
        replaced = _watch_the_probe()
        self.llm = LLM(**options, disable_log_stats=False)
        return _serve(self.llm, job) | {"replaced": replaced}

    def stop(self):
        self.llm.llm_engine.engine_core.shutdown()


def _watch_the_probe():
    """Will hold the names of the buffers that the start-up pass replaced."""
    from spinkv.engines.vllm import activation, probe

    replaced = []

    def measure(*args, original=probe.measure):
        before = [(model, name, x) for model in activation.models for name, x in model.named_buffers()]
        found = original(*args)
        replaced.extend(name for model, name, x in before if model.get_buffer(name) is not x)
        return found

    probe.measure = measure
    return replaced


def _serve(llm, job):
    rows, rounds = [], []
    if job["watch"]:
        from spinkv.engines.vllm.builder import SpinBuilder

        def build(*args, original=SpinBuilder.build, **options):
            metadata = original(*args, **options)
            rows.extend(row._asdict() for run in metadata.runs for row in run.step.read())
            return metadata

        SpinBuilder.build = build

    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    caches = (getattr(getattr(layer, "impl", None), "cache", None) for layer in layers)
    turning = {len(cache.statistics.rope.frequencies) for cache in caches if cache}

    def plain(steps):
        return [step and {token: entry.logprob for token, entry in step.items()} for step in steps or []]

    for some in job["rounds"]:
        prompts = [{"prompt_token_ids": ids} for ids in some["prompts"]]
        sampling = [SamplingParams(**some["sampling"], seed=i, detokenize=False) for i in range(len(prompts))]
        adapters = [path and LoRARequest("adapter", 1, path) for path in some.get("adapters", [None] * len(prompts))]
        results = llm.generate(prompts, sampling, lora_request=adapters if any(adapters) else None, use_tqdm=False)
        outputs = [
            {
                "cached": result.num_cached_tokens,
                "tokens": list(result.outputs[0].token_ids),
                "logprobs": plain(result.outputs[0].logprobs),
                "prompt_logprobs": plain(result.prompt_logprobs),
            }
            for result in results
        ]
        rounds.append({"outputs": outputs, "rows": rows.copy()})
        rows.clear()
    return {
        "rounds": rounds,
        "counters": {m.name: m.value for m in llm.get_metrics() if hasattr(m, "value")},
        "pool_tokens": llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens,
        "turning": sorted(turning),
        "slot_taken": AttentionBackendEnum.TURBOQUANT.is_overridden(),
    }
