"""Fuzzes the readers of files. A case may take 5 CPU-seconds and 200 MB. Linux only.

    python -m tests.data.fuzz tables conll --seconds 150 [--first 0]

Case N is the same on every run. The first file of each kind of finding is kept, and its folder is printed.
"""

import argparse
import itertools
import logging
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.data.fuzz.cases import CASES

CASE_SECONDS = 5
CASE_BYTES = 200 << 20


class Hang(BaseException):
    """No reader can catch it by accident."""


def hang(*_):
    raise Hang


def fuzz(reader, seconds, first):
    findings, stop = Counter(), time.process_time() + seconds
    folder = Path(tempfile.mkdtemp(prefix="fuzz-"))
    for number in itertools.count(first):
        if time.process_time() > stop:
            break
        case = CASES[reader][number % len(CASES[reader])]
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            case(random.Random(number), folder)
        except (Exception, Hang) as error:
            place = traceback.extract_tb(error.__traceback__)[-1 - isinstance(error, Hang)]
            kind = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            findings[kind] += 1
            if findings[kind] == 1:
                kept = shutil.copytree(folder, f"{folder}-{number}")
                print(f"case {number}, {kept}: {kind}: {str(error)[:200]!r}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        for file in folder.iterdir():
            file.unlink()
    folder.rmdir()
    print(
        f"{reader}: {number - first:,} cases in {seconds:g} CPU-seconds, findings: {dict(findings) or 'none'}"
    )
    return findings.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("readers", nargs="+", choices=CASES)
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time, for each reader")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    arguments = parser.parse_args()
    logging.disable()
    signal.signal(signal.SIGPROF, hang)
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + CASE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    findings = [fuzz(reader, arguments.seconds, arguments.first) for reader in arguments.readers]
    return int(any(findings))


if __name__ == "__main__":
    sys.exit(main())
