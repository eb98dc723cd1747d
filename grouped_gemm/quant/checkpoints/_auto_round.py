"""AutoRound, which uses GPTQ's or AWQ's packing under a config of its own."""

from grouped_gemm.quant.checkpoints import _awq as awq
from grouped_gemm.quant.checkpoints import _gptq as gptq
from grouped_gemm.quant.checkpoints._layer import (
    Config,
    Matrix,
    StoredLinear,
    option,
    pattern,
    section,
)

# GPTQ's version for each packing, or None for AWQ's.
_PACKINGS = {
    **dict.fromkeys(["auto_round:auto_gptq", "auto_round:gptq", "auto"], "gptq"),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], "gptq_v2"),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq"]),
}


def read(layer: StoredLinear, config: Config) -> Matrix:
    # Older releases call the packing the back end.
    key = (
        "backend" if config.get("backend") and "packing_format" not in config else "packing_format"
    )
    version = _PACKINGS[option(config, key, list(_PACKINGS), "auto")]
    rules = section(config, "extra_config")
    named = [name for name in layer.names if name in rules]
    named = named or [rule for rule in rules if any(map(pattern(rule).search, layer.names))]
    config = {**config, **section(rules, next(iter(named), ""))}
    if config.get("bits") in (16, 32):
        raise layer.excluded("extra_config")
    option(config, "data_type", ["int", "int_sym", "int_asym"], "int")
    if config.get("rotation_config"):
        raise ValueError("the checkpoint has a rotation_config; expected weights without one")
    plain = {key: config.get(key) for key in ("bits", "group_size", "sym")}
    return gptq.read(layer, plain | {"format": version}) if version else awq.read(layer, plain)
