"""The `hmops` command. Each subcommand is a module here with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import hmops

_COMMANDS = {
    "demo": "train a small language model that uses every op family",
    "check": "compare every available backend with the reference",
    "info": "print versions, devices and backends",
    "bench": "time hmops against plain PyTorch on this machine",
    "inspect": "list, replay or compare diagnostic captures",
}


class UsageError(Exception):
    """A fault in what the user gave us: one line, and no traceback."""


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    summary = "first import this module, which defines ops or kernels of your own"
    parser.add_argument("--import", dest="modules", action="append", metavar="MODULE", help=summary)


def _import(module: str) -> None:
    sys.path.append(os.getcwd())  # as `python -m hmops` has it
    try:
        importlib.import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(f"--import {module}: {error}") from None


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="hmops", description=hmops.__doc__)
    parser.add_argument("--version", action="version", version=f"hmops {hmops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # a command's imports may be slow, or need an extra
            command = importlib.import_module(f"hmops.cli.{name}")
            command.add_arguments(subparser)
    args = parser.parse_args(argv)
    try:
        for module in getattr(args, "modules", None) or ():
            _import(module)
        status = command.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the output went to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain too
        return 141
    except (UsageError, hmops.BackendError) as error:
        print(f"hmops {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
