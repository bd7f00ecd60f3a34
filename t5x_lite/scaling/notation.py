"""Counts and times, short enough for a table."""


def compact(count: float) -> str:
    """To three digits, as in 125M or 1.3B."""
    rounded = float(f"{count:.3g}")
    for power, suffix in ((15, None), (12, "T"), (9, "B"), (6, "M"), (3, "k")):
        if abs(rounded) >= 10**power:
            return f"{rounded / 10**power:g}{suffix}" if suffix else scientific(rounded)
    return f"{rounded:g}"


def scientific(value: float) -> str:
    """To three digits, as in 6e18."""
    digits, _, power = f"{value:.2e}".partition("e")
    return f"{float(digits):g}e{int(power)}" if power else digits


def times(factor: float) -> str:
    """To three digits, as in 0.671× or 10,000×."""
    return f"{float(f'{factor:.3g}'):,.12g}×"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
