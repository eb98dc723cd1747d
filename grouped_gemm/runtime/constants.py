"""What Python and C++ must agree on. The build reads this file, and gives C++ GG_<NAME>."""

INTERFACE = 10  # raise it when a launcher's arguments, or the module's functions, change
STRIP = 16  # the features of a quantised weight that are packed together
FEW_SLOTS_TOP_K = 32  # the most slots of a token that the kernels for few slots take


def summary() -> str:
    """The compiled module carries the one that it was built with."""
    return " ".join(f"{name}={value}" for name, value in globals().items() if name.isupper())
