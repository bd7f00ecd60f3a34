"""The JSON files that say what a stored directory holds, and in which format."""

import contextlib
import json
from typing import Any

from t5x_lite.errors import InputError
from t5x_lite.storage.paths import AnyPath
from t5x_lite.storage.writing import write_whole


def write_json(file: AnyPath, content: Any) -> None:
    write_whole(file, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_manifest(file: AnyPath, section: str) -> dict[str, Any] | None:
    """None unless the file is ours, which its having a format and `section` shows."""
    with contextlib.suppress(OSError, json.JSONDecodeError, UnicodeError):
        content = json.loads(file.read_bytes())
        if isinstance(content, dict) and {"format", section} <= content.keys():
            return content
    return None


def check_format(place: object, found: object, newest: int) -> None:
    """Every reader of what a release stored calls this: see docs/formats.md."""
    if found not in range(1, newest + 1):
        raise InputError(
            f"{place} has format {found}, and this t5x-lite reads up to format {newest}. Upgrade it."
        )
