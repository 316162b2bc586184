"""Choose a subcommand, and turn failures into one message and an exit status."""

import os
import sys

import lpcoll
from lpcoll.bench import _accuracy, _kernels, _predict, _speed
from lpcoll.bench._flags import UsageError, launched_rank

SUBCOMMANDS = {"accuracy": _accuracy.main, "kernels": _kernels.main, "predict": _predict.main}


def main(arguments: list[str]) -> int:
    """Return 0, 1 for a wrong result or a failed call, or 2 for a mistake in the command."""
    try:
        if arguments and arguments[0] in SUBCOMMANDS:
            return SUBCOMMANDS[arguments[0]](arguments[1:])
        return _speed.main(arguments)
    except UsageError as error:
        # Every rank has this error. If another failed too, the launcher might end rank 0 before
        # it has spoken.
        if launched_rank() != 0:
            return 0
        print(f"lpcoll.bench: error: {error}", file=sys.stderr)
        return 2
    except lpcoll.Error as error:
        print(f"lpcoll.bench: rank {launched_rank()}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would flush the same pipe again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
