"""Ways to damage a file: by bytes, by tokens, and by the values in its JSON."""

import re

_TOKEN = re.compile(rb"\w+|\s+|.", re.DOTALL)
_MARKS = [
    *"\n\r\t ,;|\"'[]{}#\\:.-0²\0\ufeff\u2028",
    *("", "\n\n", "\r\n", '""', '","', '"\t"', ", ", "```", "sep=", "-DOCSTART-", "B-", "I-", "1-2", "1.1"),
    *("text", "label", "word", "tag", "null", "NaN", "-1", "1e999", "0x", "1j+", "\\ud800", "\\d", "\\u"),
]
TOKENS = [*(mark.encode() for mark in _MARKS), b"\xff", b"\xff\xfe", b"\x1f\x8b", b"\x80" * 9, b"\xff\x7f"]
VALUES = [
    None,
    True,
    -1,
    1e999,
    10**30,
    "",
    " ",
    "\ud800",
    "²",
    "[1",
    [],
    [[]],
    [None],
    {},
    {"text": 3},
    [{}],
]


def mutated(content, rng):
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        content = rng.choice([_by_bytes, _by_tokens, _by_tokens, _by_lines])(content, rng)
    return content


def swollen(content, rng, size=200_000):
    """With one short stretch repeated, which shows up any work that grows as its square."""
    tokens = content.splitlines(keepends=True) if rng.random() < 0.3 else _TOKEN.findall(content)
    start = rng.randrange(len(tokens) + 1)
    stretch = b"".join(tokens[start : start + rng.randint(1, 2)]) or b" "
    stretch = rng.choice([stretch, stretch, rng.choice(TOKENS) or b" "])
    return b"".join([*tokens[:start], stretch * (size // max(len(stretch), 8)), *tokens[start:]])


def with_another_value(value, rng):
    if not isinstance(value, list | dict) or not value or rng.random() < 0.1:
        return rng.choice(VALUES)
    copy = value.copy()
    place = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[place]
    else:
        copy[place] = with_another_value(copy[place], rng)
    return copy


def _by_bytes(content, rng):
    place = rng.randrange(len(content) + 1)
    before, byte, after = content[:place], content[place : place + 1], content[place + 1 :]
    flipped = bytes(value ^ 1 << rng.randrange(8) for value in byte)
    return rng.choice(
        [before + flipped + after, before + rng.randbytes(1) + after, before + after, before, after]
    )


def _by_tokens(content, rng):
    tokens = _TOKEN.findall(content) or [b""]
    place = rng.randrange(len(tokens))
    tokens[place : place + rng.choice([0, 0, 1, 1, 3])] = [rng.choice(rng.choice([TOKENS, TOKENS, tokens]))]
    return b"".join(tokens)


def _by_lines(content, rng):
    lines = content.splitlines(keepends=True) or [b""]
    line = lines.pop(rng.randrange(len(lines)))
    for _ in range(rng.randrange(3)):
        lines.insert(rng.randrange(len(lines) + 1), line)
    return b"".join(lines)
