"""One attention layer of a SpinCache, as Transformers sees it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from spinkv.engines.hf import intercept
from spinkv.engines.hf.paged import PagedHistory
from spinkv.engines.hf.probe import Profile
from spinkv.engines.hf.published import PublishedHistory
from spinkv.engines.hf.sequences import Sequences
from spinkv.kv.scheme import Published, Scheme


class SpinLayer(CacheLayerMixin):
    """`update` only hands the new tokens back. They are stored by the attention call that follows."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, profile: Profile, scheme: Scheme | Published, sequences: Sequences, is_last: bool) -> None:
        super().__init__()
        self.geometry, self.statistics = profile.geometry, profile.statistics
        self.scheme, self.sequences, self.is_last = scheme, sequences, is_last
        self.loudest = profile.loudest if isinstance(scheme, Published) else None
        self.is_sliding = self.geometry.sliding is not None
        self.reset()

    def reset(self) -> None:
        self.history: PagedHistory | PublishedHistory | None = None
        self.seen, self.is_initialized = 0, False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype = torch.float32 if value_states.dtype == torch.float64 else value_states.dtype
        rest = self.sequences.window, len(key_states), self.dtype
        if isinstance(self.scheme, Published):
            assert self.loudest is not None
            self.history = PublishedHistory(self.geometry, self.loudest, self.scheme, *rest)
        else:
            self.history = PagedHistory(self.geometry, self.statistics, self.scheme, *rest)
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        g, shape, device = self.geometry, key_states.shape, self.statistics.mean.device
        if len(shape) != 4 or shape[1::2] != (g.kv_heads, g.key_dim) or value_states.shape != (*shape[:3], g.value_dim):
            raise ValueError(
                f"this cache was made for a model with keys of [batch, {g.kv_heads}, tokens, {g.key_dim}] and values "
                f"of size {g.value_dim}, and was given the shapes {list(shape)} and {list(value_states.shape)}"
            )
        if key_states.device != device:
            raise ValueError(f"this cache was made with the layer on {device}, not {key_states.device}; make a new one")
        # By weak reference, so that a call that never comes keeps nothing alive.
        intercept.claim_next(functools.partial(_deliver, weakref.ref(self), weakref.ref(key_states)))
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.seen + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def tensors(self) -> list[Tensor]:
        own = [self.statistics.mean, self.statistics.balance, *(self.loudest or ())]
        return own + (self.history.tensors() if self.history else [])

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        (batch, heads, new, _), sequences, sliding = query.shape, self.sequences, self.geometry.sliding
        if heads != self.geometry.heads:
            raise ValueError(f"this cache was made for a model with {self.geometry.heads} query heads, not {heads}")
        if options.get("dropout"):
            raise ValueError("SpinCache does not apply attention dropout; call model.eval() first")
        if options.get("output_attentions"):
            raise ValueError("SpinCache never holds the attention weights, so output_attentions cannot be used with it")
        if sequences.forward is None:
            sequences.begin(batch, new, attention_mask, sliding, options.get("position_ids"))
        forward = sequences.forward
        if forward is None or self.seen + new != sequences.seen:
            raise RuntimeError("an earlier forward pass stopped half way through this cache; call its reset()")
        sequences.check(forward, attention_mask, new, sliding)
        if not self.seen:
            self.lazy_initialization(key, value)
        assert self.history is not None

        tokens = [x.detach().transpose(1, 2).flatten(0, 1).to(self.dtype) for x in (query, key, value)]
        if forward.real is None:
            out = self.history.attend(sequences, forward, *tokens)
        else:
            out = tokens[0].new_zeros(batch * new, heads, self.geometry.value_dim)
            if len(forward.real):
                out[forward.real] = self.history.attend(sequences, forward, *(x[forward.real] for x in tokens))
        self.seen += new
        if self.is_last:
            sequences.forward = None
        return out.view(batch, new, heads, -1).to(value.dtype)


def _deliver(
    layer: "weakref.ref[SpinLayer]", expected: "weakref.ref[Tensor]", own: Callable[..., Any], module: torch.nn.Module,
    query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any,
) -> Any:  # fmt: skip
    target = layer()
    if target is None or key is not expected():  # the claim is left over from a pass that was interrupted
        return own(module, query, key, value, *args, **options)
    # Ordinary tensors can be updated both in and out of inference mode.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(key.device.type, enabled=False):
        out = target.attend(query, key, value, *args, **options)
    return _NoGradient.apply(out, query, key, value) if query.requires_grad or value.requires_grad else out, None


class _NoGradient(torch.autograd.Function):
    """Makes `backward` fail, where it would otherwise leave attention out."""

    @staticmethod
    def forward(context: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError("no gradient flows through a SpinCache; it is for inference")
