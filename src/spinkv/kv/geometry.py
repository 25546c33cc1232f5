"""One description of an attention layer, which every engine fills in and every kernel reads."""

from dataclasses import dataclass

from torch import Tensor

MAX_DIM = 512  # up to here, a 16-bit query times int8 levels fits the kernels' 32-bit sums


class UnsupportedModelError(ValueError):
    """The model does something that a packed cache would get wrong."""


@dataclass(frozen=True, eq=False)
class Geometry:
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float  # multiplies query . key
    softcap: float | None = None  # a logit becomes softcap * tanh(logit / softcap)
    sliding: int | None = None  # a query sees this many tokens, its own included
    sinks: Tensor | None = None  # [heads] learned logits that take weight and add no value
    alibi: Tensor | None = None  # [heads] what a logit loses for each token of distance

    def __post_init__(self) -> None:
        if max(self.key_dim, self.value_dim) > MAX_DIM or self.key_dim % 2:
            raise UnsupportedModelError(
                f"spinkv takes even head sizes up to {MAX_DIM}, and this model has {self.key_dim} for keys and "
                f"{self.value_dim} for values"
            )
        if self.heads % self.kv_heads:
            raise UnsupportedModelError(f"{self.heads} query heads do not divide among {self.kv_heads} KV heads")

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    def oldest(self, index: int) -> int:
        """The first token that the query at `index` sees."""
        return 0 if self.sliding is None else max(0, index - self.sliding + 1)
