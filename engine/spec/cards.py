"""The GPUs that ``hardware.gpu`` names: NVIDIA's figures for each, and the share of them that a plan assumes."""

import re
from typing import Any, NamedTuple

from .errors import ConfigError
from .words import show, suggest


class Shares(NamedTuple):
    """What training gets of a card's rated figures. These are assumptions, not measurements."""

    products: float  # of the tensor cores' rate
    bandwidth: float
    memory: float  # the rest is taken by the driver, a desktop or error correction


# A GeForce's tensor cores are held to half their rate when they add in float32, so they reach nearly all of that.
_GEFORCE = Shares(0.97, 0.9, 0.96)
# Server cards lower their clock at their power limit. Those with GDDR6 give a 16th of it to error correction.
_LOW_POWER, _GDDR6 = Shares(0.45, 0.75, 0.9), Shares(0.6, 0.75, 0.9)
_A100, _HOPPER = Shares(0.75, 0.85, 0.96), Shares(0.61, 0.75, 0.96)
_FLOAT32_SHARE = 0.7


class Card(NamedTuple):
    gigabytes: int
    half_tflops: float  # of dense 16-bit products that add in float32
    float32_tflops: float
    memory_gbps: float
    link_gbps: float  # what copies get each way: 12 of PCIe 3.0 x16, 24 of 4.0 and 50 of 5.0; half with 8 lanes
    shares: Shares
    is_ampere_or_later: bool = True  # which brought bfloat16 and TF32

    @property
    def usable_bytes(self) -> int:
        return int(self.gigabytes * 1024 * self.shares.memory) * 2**20

    @property
    def bandwidth(self) -> float:
        return self.memory_gbps * 1e9 * self.shares.bandwidth

    def flops(self, dtype: str = "float16") -> float:
        """Of a large matrix product. A type that the tensor cores lack runs at float32's rate."""
        half = self.half_tflops * 1e12 * self.shares.products
        rates = {"float16": half} | ({"bfloat16": half, "tf32": half / 2} if self.is_ampere_or_later else {})
        return rates.get(dtype, self.float32_tflops * 1e12 * _FLOAT32_SHARE)


CARDS = {
    "t4": Card(16, 65, 8.1, 320, 12, _LOW_POWER, is_ampere_or_later=False),
    "l4": Card(24, 121, 30.3, 300, 24, _LOW_POWER),
    "a10": Card(24, 125, 31.2, 600, 24, _GDDR6),
    "l40s": Card(48, 362, 91.6, 864, 24, _GDDR6),
    "a100": Card(40, 312, 19.5, 1555, 24, _A100),
    "a100-80gb": Card(80, 312, 19.5, 2039, 24, _A100),
    "h100": Card(80, 989, 66.9, 3350, 50, _HOPPER),
    "h100-pcie": Card(80, 756, 51.2, 2000, 50, _HOPPER),
    "h200": Card(141, 989, 66.9, 4800, 50, _HOPPER),
    "rtx3060": Card(12, 25.5, 12.7, 360, 24, _GEFORCE),
    "rtx3060ti": Card(8, 32.4, 16.2, 448, 24, _GEFORCE),
    "rtx3070": Card(8, 40.6, 20.3, 448, 24, _GEFORCE),
    "rtx3080": Card(10, 59.5, 29.8, 760, 24, _GEFORCE),
    "rtx3090": Card(24, 71, 35.6, 936, 24, _GEFORCE),
    "rtx4060": Card(8, 30.2, 15.1, 272, 12, _GEFORCE),
    "rtx4060ti": Card(8, 44.1, 22.1, 288, 12, _GEFORCE),
    "rtx4060ti-16gb": Card(16, 44.1, 22.1, 288, 12, _GEFORCE),
    "rtx4070": Card(12, 58.3, 29.1, 504, 24, _GEFORCE),
    "rtx4070ti": Card(12, 80.2, 40.1, 504, 24, _GEFORCE),
    "rtx4080": Card(16, 97.5, 48.7, 717, 24, _GEFORCE),
    "rtx4090": Card(24, 165.2, 82.6, 1008, 24, _GEFORCE),
    "rtx5070ti": Card(16, 87.9, 43.9, 896, 50, _GEFORCE),
    "rtx5080": Card(16, 112.6, 56.3, 960, 50, _GEFORCE),
    "rtx5090": Card(32, 209.5, 104.8, 1792, 50, _GEFORCE),
}


def card_name(key: str, value: Any) -> str:
    """The check of ``hardware.gpu``. It also reads what nvidia-smi prints, as in ``NVIDIA A100-SXM4-80GB``."""
    typed = _letters(show(value))
    names = {_letters(name) + size: name for name, card in CARDS.items() for size in ("", f"{card.gigabytes}gb")}
    for spelling in (typed, typed.replace("pcie", "")):
        if spelling in names:
            return names[spelling]
    hint = suggest(f"rtx{typed}" if typed[:1].isdigit() else typed, CARDS)
    raise ConfigError(
        f"{key}={show(value)} is not a known card.{hint} The cards are {', '.join(CARDS)}. "
        "Describe another with hardware.tflops, hardware.memory_gbps and budget."
    )


def _letters(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|sxm(\d\b)?|hbm\de?|[^a-z0-9]", "", name.lower()).replace("gib", "gb")
