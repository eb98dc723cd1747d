"""GPTQModel's per-layer rules, which its GPTQ and its AWQ checkpoints may have."""

from grouped_gemm.quant.checkpoints._layer import Config, StoredLinear, pattern, section


def for_layer(layer: StoredLinear, config: Config) -> Config:
    """Any "-:" rule that matches the start of the name leaves it out. Else the first rule wins."""
    rules = section(config, "dynamic")
    matching = [
        rule
        for rule in rules
        if any(map(pattern(rule.removeprefix("-:").removeprefix("+:")).match, layer.names))
    ]
    for rule in matching:
        if rule.startswith("-:"):
            raise layer.excluded(f"rule {rule!r}")
    return {**config, **section(rules, matching[0])} if matching else config
