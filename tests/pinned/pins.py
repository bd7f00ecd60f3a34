"""Files of what a release has promised. With `PIN_NEW=1`, a test adds what is new to its file, and removes nothing."""

import os

HOW_TO_PIN = "these are new: run this test again with PIN_NEW=1"


def read_lines(file):
    return file.read_text(encoding="utf-8").splitlines()


def write_lines(file, lines):
    file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def is_pinning():
    return os.environ.get("PIN_NEW") == "1"


def assert_pinned(found, file, *, if_changed="these were released, and have gone or changed"):
    found, pins = set(found), set(read_lines(file))
    assert sorted(pins - found) == [], if_changed
    if is_pinning():
        write_lines(file, sorted(found))
    else:
        assert sorted(found - pins) == [], HOW_TO_PIN
