"""Lets vLLM's CUDA wheel run on a CPU, for the tests. The scheduler, the runner and the models are vLLM's own."""


def activate():
    """vLLM calls this while it is being imported."""
    return "vllm_on_cpu.platform.PlainCpu"
