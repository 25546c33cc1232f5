"""Reads each attention layer's geometry and key statistics from one forward pass of the model."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from spinkv import kernels, texts
from spinkv.engines import ropes
from spinkv.engines.hf import intercept, masks
from spinkv.kv.geometry import Geometry, UnsupportedModelError
from spinkv.kv.statistics import KeyStatistics

# Tensors passed to an attention function that we apply, or that do not change its result.
_UNDERSTOOD = {"s_aux", "position_ids", "cache_position", "attention_mask"}
_SUPPORTED = (
    "SpinCache takes decoder-only models with ordinary causal attention, such as Llama, Mistral, Qwen and GPT-2"
)


@dataclass(frozen=True, eq=False)
class Profile:
    geometry: Geometry
    statistics: KeyStatistics
    loudest: tuple[Tensor, Tensor]  # [kv heads, dim] each: the keys' and the values' channels by falling energy


_known: weakref.WeakKeyDictionary[Any, dict[bool, tuple[object, dict[int, Profile]]]] = weakref.WeakKeyDictionary()


def as_argument(model: PreTrainedModel, cache: Cache) -> dict[str, Cache]:
    """The cache under the keyword that this version of Transformers prefers."""
    renamed = "cache" in inspect.signature(model.base_model.forward).parameters
    return {"cache" if renamed else "past_key_values": cache}


def plain_layers(model: PreTrainedModel) -> list[Any]:
    """The cache layers that the model would make for itself."""
    return DynamicCache(config=model.config).layers


def profiles(model: PreTrainedModel, calibrate: bool) -> dict[int, Profile]:
    """By layer index. Measured once for a model, and again when its weights have moved or changed."""
    config = getattr(model, "config", None)
    if not isinstance(model, torch.nn.Module) or not hasattr(config, "get_text_config"):
        raise TypeError(f"SpinCache takes a loaded Transformers model first, not a {type(model).__name__}")
    weights = hash(tuple((p.device, p.dtype, p.data_ptr(), p.is_inference() or p._version) for p in model.parameters()))
    known = _known.setdefault(model, {})
    if calibrate not in known or known[calibrate][0] != weights:
        try:
            known[calibrate] = weights, _Pass(model, calibrate).run()
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{type(model).__name__} is not supported: {error}. {_SUPPORTED}") from None
    return known[calibrate][1]


class _Recorder(Cache):
    """Keeps no keys, and notes the latest update."""

    latest: tuple[int, Tensor, Tensor] | None = None

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.latest is not None:
            raise UnsupportedModelError("its attention does not go through Transformers' AttentionInterface")
        self.latest = layer_idx, keys, values
        return keys, values


class _Pass:
    def __init__(self, model: PreTrainedModel, calibrate: bool) -> None:
        self.model, self.calibrate = model, calibrate
        self.config = model.config.get_text_config(decoder=True)
        if model.config.is_encoder_decoder or getattr(self.config, "add_cross_attention", False):
            raise UnsupportedModelError("it has cross-attention")
        if getattr(self.config, "attention_chunk_size", None):
            raise UnsupportedModelError("it attends in chunks")
        if "flex" in str(self.config._attn_implementation):
            raise UnsupportedModelError("its masks are FlexAttention's; load it with attn_implementation='sdpa'")
        self.cache = _Recorder(layers=plain_layers(model))
        self.found: dict[int, Profile] = {}

    def run(self) -> dict[int, Profile]:
        try:
            embedding = self.model.get_input_embeddings()
        except NotImplementedError:
            embedding = None
        if not isinstance(embedding, torch.nn.Embedding):
            raise UnsupportedModelError("it does not read tokens")
        kernels.choose(embedding.weight.device.type)
        limit = getattr(self.config, "max_position_embeddings", None) or 1 << 30
        tokenizer = self._tokenizer() if self.calibrate else None
        tokens = texts.probe_tokens(tokenizer, embedding.num_embeddings, limit if self.calibrate else min(4, limit))

        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.inference_mode(False), torch.no_grad(), intercept.claim_all(self._observe):
                ids = torch.tensor([tokens], device=embedding.weight.device)
                self.model.base_model(input_ids=ids, use_cache=True, **as_argument(self.model, self.cache))
        finally:
            for module, training in modes:
                module.training = training
        if self.cache.latest is not None:
            raise UnsupportedModelError("its attention does not go through Transformers' AttentionInterface")
        if not self.found:
            raise UnsupportedModelError("it has no attention layer that keeps a KV cache")
        return self.found

    def _tokenizer(self) -> Any | None:
        if not self.model.name_or_path:
            return None
        try:
            return AutoTokenizer.from_pretrained(self.model.name_or_path, trust_remote_code=False)
        except (OSError, ValueError, TypeError, ImportError):  # the ways in which a folder can lack a usable one
            return None

    def _observe(
        self, own: Callable[..., Any], module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor,
        attention_mask: Tensor | None = None, **options: Any,
    ) -> Any:  # fmt: skip
        if self.cache.latest is None:
            raise UnsupportedModelError("an attention layer keeps no KV cache of its own")
        (index, stored_key, stored_value), self.cache.latest = self.cache.latest, None
        layer = self.cache.layers[index]
        if key is not stored_key or value is not stored_value:
            raise UnsupportedModelError("it changes keys or values after it reads its cache, as latent attention does")
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or index in self.found:
            raise UnsupportedModelError(f"layer {index} keeps more in its cache than one set of keys and values")
        if strange := [name for name, x in options.items() if isinstance(x, Tensor) and name not in _UNDERSTOOD]:
            raise UnsupportedModelError(f"its attention also takes {', '.join(strange)}")
        if options.get("is_causal", getattr(module, "is_causal", True)) is False:
            raise UnsupportedModelError("its attention is not causal")
        kernels.choose(key.device.type)

        sinks = options.get("s_aux")
        geometry = Geometry(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            key_dim=key.shape[3],
            value_dim=value.shape[3],
            scale=float(options.get("scaling") or key.shape[3] ** -0.5),
            softcap=options.get("softcap"),
            sliding=getattr(layer, "sliding_window", None),
            sinks=None if sinks is None else sinks.detach().float(),
        )
        masks.check(attention_mask, torch.ones(1, key.shape[2], dtype=torch.bool), key.shape[2], geometry.sliding)
        self.found[index] = self._profile(geometry, *(x[0].transpose(0, 1) for x in (query, key, value)))
        return own(module, query, key, value, attention_mask, **options)

    def _profile(self, geometry: Geometry, queries: Tensor, keys: Tensor, values: Tensor) -> Profile:
        if self.calibrate:
            statistics = KeyStatistics.measure(queries, keys, ropes.candidates(self.model, geometry.key_dim))
        else:
            statistics = KeyStatistics.neutral(geometry, keys.device)
        energies = (x[1:].float().square().mean(0) * self.calibrate for x in (keys, values))
        key_order, value_order = (energy.argsort(dim=-1, descending=True, stable=True) for energy in energies)
        return Profile(geometry, statistics, (key_order, value_order))
