"""What the subcommands' command lines share."""

import argparse
import importlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import lpcoll

T = TypeVar("T")

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


class UsageError(Exception):
    """A mistake in the command or in its files."""


def require(module: str, flag: str, need: str) -> Any:
    """Import a module that a flag needs."""
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError):  # mpi4py raises the second when it finds no MPI
        raise UsageError(f"{flag} needs {need}") from None


def launched_rank() -> int:
    """Return this process's rank as its launcher gives it, which needs no communicator."""
    names = ("RANK",) if "TORCHELASTIC_RUN_ID" in os.environ else _RANK_VARIABLES
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), 0)


class Parser(argparse.ArgumentParser):
    """A parser that speaks once, however many ranks run it."""

    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        super().__init__(prog, description=description, epilog=epilog, allow_abbrev=False)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_args(_rejoin_lists(sys.argv[1:] if args is None else args), namespace)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee `{self.prog} --help`.")

    def print_help(self, file: Any = None) -> None:
        if launched_rank() == 0:
            super().print_help(file)

    def add_codec_flag(self, default: str, which: str = "codecs") -> None:
        """Add --codec, which takes a list."""
        self.add_argument(
            "--codec",
            type=list_of(parse_codec),
            default=default,
            metavar="LIST",
            help=f"{which}, with commas (%(default)s)",
        )

    def add_output_flags(self) -> None:
        """Add --json and --plot."""
        self.add_argument("--json", metavar="FILE", help="save the rows as JSON")
        self.add_argument("--plot", metavar="FILE", help="save a plot, such as plot.png or .svg")


def _rejoin_lists(arguments: Iterable[str]) -> list[str]:
    """The shell makes two arguments of the list in `--compare mpi, gloo`."""
    joined: list[str] = []
    for argument in arguments:
        continues = joined and (joined[-1].endswith(",") or argument == ",")
        if continues and not argument.startswith("-"):
            joined[-1] += argument
        else:
            joined.append(argument)
    return joined


def word(text: str) -> str:
    """Read a name as people type it: in any case, and with stray spaces."""
    return "".join(text.lower().split())


def parse_size(text: str) -> int:
    """Read a number of bytes that holds whole float32 values, such as 4096, 64K or 1.5 MiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMG])I?)?B?", text.strip().upper())
    size = float(match[1]) * _UNITS[match[2] or ""] if match else math.nan
    if size % 4 != 0:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size: give a multiple of 4 bytes, such as 4096, 64K, 32M or 1G"
        )
    return int(size)


def format_size(size: int) -> str:
    """Write a number of bytes as parse_size reads it."""
    unit = max((u for u in _UNITS if size % _UNITS[u] == 0), key=_UNITS.__getitem__)
    return f"{size // _UNITS[unit]}{unit}" if size else "0"


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    """Return a reader of integers from `least` to `most`."""

    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            limits = f"{least} or more" if most == math.inf else f"{least} to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {limits}")
        return int(text)

    return parse


def count_or_auto(text: str) -> int | str:
    """Read a value of `threads=` or `rails=`."""
    if word(text) == "auto":
        return "auto"
    try:
        return whole_number(1)(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}, or auto") from None


def list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Return a reader of lists with commas, which drops repeats."""

    def parse_list(text: str) -> list[T]:
        items = [item.strip() for item in text.split(",")]
        if not all(items):
            raise argparse.ArgumentTypeError(f"{text!r} has an empty entry")
        return list(dict.fromkeys(map(parse, items)))

    return parse_list


def parse_codec(text: str) -> str:
    """Return a codec that the core accepts. It labels rows, so its options stay as they came."""
    try:
        lpcoll.Codec(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return word(text)
