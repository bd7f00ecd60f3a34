"""`t5x-lite COMMAND`: picks the command, and turns errors into exit codes."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from t5x_lite import __version__
from t5x_lite.cli.options import split_overrides
from t5x_lite.errors import InputError, RunError

COMMANDS = (
    "train",
    "config",
    "tokenizer",
    "prepare",
    "inspect",
    "plan",
    "bench",
    "evaluate",
    "generate",
    "predict",
    "export",
    "compress",
    "sweep",
    "fit",
    "report",
    "attention",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="t5x-lite",
        description="Pretrain BERT, GPT and T5 models with JAX.",
        epilog="Try: t5x-lite train --config t5:tiny --workdir runs/demo",
    )
    parser.add_argument("--version", action="version", version=f"t5x-lite {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"t5x_lite.cli.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        words, overrides = split_overrides(sys.argv[1:] if argv is None else argv)
        arguments = build_parser().parse_args(words)
        if overrides and "config" not in arguments:
            raise InputError(f"{arguments.command} takes no --config.KEY overrides.")
        arguments.overrides = overrides

        from t5x_lite.cli.terminal import logging_to_stderr

        with logging_to_stderr():
            return arguments.run(arguments) or 0
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
