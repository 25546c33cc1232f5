"""vLLM's CPU platform, less the compiled operations that only its CPU build has."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

_missing = torch.library.Library("_C", "FRAGMENT")
_missing.define("init_cpu_memory_env(int[] nodes) -> ()")
_missing.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
_missing.define(
    "causal_conv1d_update_cpu_vec(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, str? activation, "
    "Tensor? rows, Tensor? starts, int pad) -> Tensor"
)


def _convolve_one_token(x, state, weight, bias, activation, rows, starts, pad):
    assert activation is None and starts is None
    window = torch.cat([state[rows], x[..., None].to(state.dtype)], -1)
    state[rows] = window[..., 1:]
    return ((window * weight).sum(-1) + (0 if bias is None else bias)).to(x.dtype)


_missing.impl("causal_conv1d_update_cpu_vec", _convolve_one_token, "CompositeExplicitAutograd")
torch.cpu._is_amx_tile_supported = lambda: False  # or linear layers are packed by a compiled operation


class PlainCpu(CpuPlatform):
    update_block_size_for_backend = classmethod(Platform.update_block_size_for_backend.__func__)  # as on CUDA

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.parallel_config.world_size == 1:
            vllm_config.parallel_config.distributed_executor_backend = "uni"

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.kv_cache_dtype == "auto":
            return "vllm_on_cpu.attention.PlainBackend"
        # CUDA's automatic choice ends at this slot.
        backend = (selected_backend or AttentionBackendEnum.TURBOQUANT).get_class()
        if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise ValueError(f"No valid attention backend found: {reasons}")
        return ".".join(backend.full_cls_name())
