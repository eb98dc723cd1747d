"""What Python and C++ must agree on. The build reads this file, and gives C++ GG_<NAME>."""

INTERFACE = 2  # raise it when a launcher's arguments, or the module's functions, change
STRIP = 16  # the features of a quantised weight that are packed together


def summary() -> str:
    """The compiled module carries the one that it was built with."""
    return " ".join(f"{name}={value}" for name, value in globals().items() if name.isupper())
