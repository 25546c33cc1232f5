"""Built-in texts: one to gather key statistics on, and another, unlike it, to ask questions and measure on."""

import random
from importlib import resources
from typing import Any, Literal

from spinkv.kv.statistics import PROBE_TOKENS


def read(name: Literal["probe", "story"]) -> str:
    return resources.files(__name__).joinpath(f"{name}.txt").read_text(encoding="utf-8")


def probe_tokens(tokenizer: Any | None, vocabulary: int, limit: int) -> list[int]:
    """The tokens of the start-up pass: the built-in text or, with no tokenizer that fits the model, random ones."""
    count = min(PROBE_TOKENS, limit)
    # Tokenizers differ in the side that they cut, so this limit only stills their warning about long texts.
    tokens = [] if tokenizer is None else tokenizer.encode(read("probe"), truncation=True, max_length=1 << 20)[:count]
    if len(set(tokens)) > count // 16 and max(tokens) < vocabulary:
        return list(tokens)
    generator = random.Random(0)
    return [int(generator.random() * vocabulary) for _ in range(count)]
