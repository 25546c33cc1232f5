"""The names of the schemes, and what they stand for."""

from dataclasses import dataclass

BITS = (2, 3, 4, 8)
DEFAULT = "k4v4"
WINDOW = 64  # recent tokens that stay exact
MAX_WINDOW = 4096


@dataclass(frozen=True)
class Scheme:
    """Packed pages with this many bits a coordinate."""

    key_bits: int
    value_bits: int

    @property
    def name(self) -> str:
        return f"k{self.key_bits}v{self.value_bits}"


@dataclass(frozen=True)
class Published:
    """A method from the literature, for comparison: a `Quantizer`'s bits and mode for the keys and for the values."""

    name: str
    keys: tuple[float, str]
    values: tuple[float, str]


PAGED = {scheme.name: scheme for scheme in (Scheme(k, v) for k in BITS for v in BITS)}
PUBLISHED = {
    scheme.name: scheme
    for scheme in (
        *(Published(f"paper-{bits}", (bits, "mse"), (bits, "mse")) for bits in (2.5, 3.5)),
        *(Published(f"qjl-k{k}v{v}", (k, "prod"), (v, "group")) for k in (3, 4) for v in (2, 4)),
    )
}


def parse(name: str) -> Scheme | Published:
    found = (PAGED.get(name) or PUBLISHED.get(name)) if isinstance(name, str) else None
    if found is None:
        raise ValueError(f"unknown scheme {name!r}; the choices are {', '.join([*PAGED, *PUBLISHED])}")
    return found


def parse_paged(name: str) -> Scheme:
    if name not in PAGED:
        known = f"{name} runs only in SpinCache" if name in PUBLISHED else f"unknown scheme {name!r}"
        raise ValueError(f"{known}; the choices here are {', '.join(PAGED)}")
    return PAGED[name]


def check_window(window: int) -> int:
    if isinstance(window, bool) or not isinstance(window, int) or not 0 <= window <= MAX_WINDOW:
        raise ValueError(f"window must be a whole number from 0 to {MAX_WINDOW}, not {window!r}")
    return window
