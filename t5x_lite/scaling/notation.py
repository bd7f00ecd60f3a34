"""Large numbers to three digits."""


def compact(count: float) -> str:
    """As in 125M or 1.3B."""
    rounded = float(f"{count:.3g}")
    for power, suffix in ((15, None), (12, "T"), (9, "B"), (6, "M"), (3, "k")):
        if abs(rounded) >= 10**power:
            return f"{rounded / 10**power:g}{suffix}" if suffix else scientific(rounded)
    return f"{rounded:g}"


def scientific(value: float) -> str:
    """As in 6e18."""
    digits, _, power = f"{value:.2e}".partition("e")
    return f"{float(digits):g}e{int(power)}" if power else digits
