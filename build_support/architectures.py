"""Reads TORCH_CUDA_ARCH_LIST."""

import re
from typing import NamedTuple

DEFAULT = "7.5;8.0+PTX;9.0"
_NAMES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


class Architecture(NamedTuple):
    sm: int
    ptx: bool

    def __str__(self) -> str:
        return f"{self.sm // 10}.{self.sm % 10}{'+PTX' * self.ptx}"

    def flag(self) -> str:
        code = f"[sm_{self.sm},compute_{self.sm}]" if self.ptx else f"sm_{self.sm}"
        return f"-gencode=arch=compute_{self.sm},code={code}"


def from_one_ptx(targets: list[Architecture]) -> str:
    """The flag for code that uses nothing newer than the first has. It compiles in less time."""
    virtual = f"compute_{targets[0].sm}"
    codes = [f"sm_{target.sm}" for target in targets] + [virtual] * any(x.ptx for x in targets)
    return f"-gencode=arch={virtual},code=[{','.join(codes)}]"


def parse(text: str | None, nvcc: tuple[int, ...] = (13, 0)) -> list[Architecture]:
    """The architectures in torch's notation, such as "8.0 8.6+PTX;9.0a", in rising order."""
    # Driver 580 runs the machine code of any CUDA 13, but cannot compile PTX from after 13.0.
    default = f"{DEFAULT};10.0;12.0" if nvcc >= (13, 1) else DEFAULT
    text = (text or "").strip() or default
    for name, numbers in _NAMES.items():
        text = text.replace(name, numbers)
    ptx: dict[int, bool] = {}
    for entry in re.findall(r"[^;,\s]+", text):
        found = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)*", entry)
        if not found:
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}; expected entries such as 8.0, 8.6+PTX or 9.0a"
            )
        sm = int(found[1] + found[2])
        ptx[sm] = ptx.get(sm, False) or bool(found[3])
    return [Architecture(*item) for item in sorted(ptx.items())]
