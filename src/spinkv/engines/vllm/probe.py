"""Gathers the key statistics in one forward pass of the loaded model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.model_executor.layers.attention import Attention
from vllm.sequence import IntermediateTensors
from vllm.tokenizers import cached_tokenizer_from_config

from spinkv import texts
from spinkv.engines import ropes
from spinkv.engines.vllm import activation, settings
from spinkv.kernels import dense
from spinkv.kv.geometry import Geometry
from spinkv.kv.statistics import KeyStatistics


class _Observer:
    """Stands in for a layer's implementation, with plain attention over the tokens that it has been shown."""

    def __init__(self, layer: Any, model: Any, tokens: int, wanted: bool) -> None:
        self.impl, self._model, self._tokens, self._wanted = layer.impl, model, tokens, wanted
        sizes = layer.num_heads, layer.num_kv_heads, layer.head_size, layer.head_size_v
        self._geometry = (
            self.impl.cache.geometry if wanted else Geometry(*sizes, self.impl.scale, None, layer.sliding_window)
        )
        self._seen: list[Tensor] = []
        self.statistics: KeyStatistics | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.impl, name)

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, output: Tensor, **__: Any
    ) -> Tensor:
        new = [query, key, value]
        q, k, v = (torch.cat(pair) for pair in zip(self._seen or [x[:0] for x in new], new, strict=True))
        dense.attend(self._geometry, query, k, v, output)
        self._seen = [q, k, v] if len(k) < self._tokens else []
        if self._wanted and not self._seen:
            self.statistics = KeyStatistics.measure(q, k, ropes.candidates(self._model, k.shape[2]))
        return output


@torch.inference_mode()
def measure(config: Any, layers: list[Any]) -> dict[Any, KeyStatistics]:
    """For those of `layers` that the target model runs. A draft model's go without.

    With no metadata, vLLM's recurrent layers touch no state, and nothing is written to any cache.
    """
    wanted = {layer for layer in layers if not layer.is_draft_layer}
    if not wanted:
        return {}
    remedy = 'use --additional-config \'{"spinkv": {"probe": false}}\''
    owners = sorted((x for x in activation.models if wanted <= set(x.modules())), key=lambda x: len(list(x.modules())))
    if not owners:
        raise settings.refuse(config, "gathering key statistics on a model that does not generate text", remedy)
    model, device = owners[0], layers[0].impl.scratch.device  # the innermost takes plain tokens

    tokenizer, shape = cached_tokenizer_from_config(config.model_config), config.model_config
    ids = torch.tensor(texts.probe_tokens(tokenizer, shape.get_vocab_size(), shape.max_model_len), device=device)
    observers = {x: _Observer(x, model, len(ids), x in wanted) for x in model.modules() if isinstance(x, Attention)}
    with _restored(model):
        for layer, observer in observers.items():
            layer.impl = observer
        # vLLM's own buffers hold only so many tokens.
        for positions in torch.arange(len(ids), device=device).split(config.scheduler_config.max_num_batched_tokens):
            if config.lora_config is not None:
                owners[-1].lora_manager.set_adapter_mapping(LoRAMapping((0,) * len(positions), (0,), is_prefill=True))
            context = set_forward_context(None, config, num_tokens=len(positions), skip_compiled=True)
            with context, _unwritten_as_nan(shape.is_hybrid):
                _run_stage(model, ids[positions], positions)

    # After an image, multimodal RoPE's positions are no longer the tokens' indices.
    adrift = (
        shape.uses_mrope and shape.multimodal_config is not None and not shape.multimodal_config.language_model_only
    )
    found = {}
    for layer in wanted:
        statistics = observers[layer].statistics
        if statistics is None:
            raise settings.refuse(config, f"this model: its start-up pass gave no keys for {layer.layer_name}", remedy)
        if (statistics.mean + statistics.balance).isfinite().all():
            found[layer] = statistics.adrift(shape.max_model_len) if adrift else statistics
    return found


def _run_stage(model: Any, ids: Tensor, positions: Tensor) -> None:
    """This rank's part of the pipeline, which is usually all of it."""
    stages = get_pp_group()
    before = None if stages.is_first_rank else IntermediateTensors(stages.recv_tensor_dict())
    after = model(input_ids=ids if stages.is_first_rank else None, positions=positions, intermediate_tensors=before)
    if not stages.is_last_rank:
        stages.send_tensor_dict(after.tensors)


@contextlib.contextmanager
def _restored(model: Any) -> Iterator[None]:
    """Puts every module's attributes and buffers back.

    vLLM has compiled the model by now, with no guards, and some modules change when they run uncompiled. gpt-oss's
    RoPE swaps its float32 table for a bfloat16 one, which the compiled graph would go on reading as float32.
    """
    saved = [(held, dict(held)) for module in model.modules() for held in (vars(module), module._buffers)]
    try:
        yield
    finally:
        for held, before in saved:
            held.clear()
            held.update(before)


@contextlib.contextmanager
def _unwritten_as_nan(needed: bool) -> Iterator[None]:
    """Some recurrent layers leave their output unwritten here. The keys after them must give no statistics."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    if needed:
        torch.use_deterministic_algorithms(True, warn_only=True)  # under which `torch.empty` fills with NaN
    try:
        yield
    finally:
        if needed:
            torch.use_deterministic_algorithms(before, warn_only=warn_only)
