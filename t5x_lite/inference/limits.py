"""How long a row may be."""

from t5x_lite.models.settings import ModelSettings


def last_position(settings: ModelSettings) -> int | None:
    """The most tokens that a stack can read, or None where its positions go on for ever."""
    if settings.positions != "learned" or settings.max_positions is None:
        return None
    return settings.max_positions - (settings.prompt_tokens or 0)
