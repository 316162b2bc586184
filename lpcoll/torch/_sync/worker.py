"""A worker's side: it gets an update from the root or a file, and checks all of it first."""

from pathlib import Path
from typing import NamedTuple

from lpcoll._communicator import Communicator
from lpcoll.torch._sync import protocol
from lpcoll.torch._sync.result import SyncResult
from lpcoll.torch._sync.update import Update, parse
from lpcoll.torch._sync.weights import Weights


class Checked(NamedTuple):
    """An update that is fit to be applied."""

    result: SyncResult
    update: Update | None  # None if the weights are that version already
    digest: bytes  # of the weights that it was checked against


def receive(comm: Communicator, root: int, weights: Weights, version: int) -> Checked:
    """Take part in one broadcast."""
    with protocol.aborting(comm):
        problem = protocol.join(comm, root, weights.layout, version)
        if not problem:
            digest = weights.digest()
            version, data = protocol.fetch(comm, root, digest)
    if problem:
        raise ValueError(problem)
    try:
        update = parse(data) if data else None
        if update:
            weights.check(update)
    except ValueError as error:
        raise ValueError(f"cannot apply version {version}: {error}") from None
    return Checked(SyncResult(version, len(data)), update, digest)


def read(path: Path, weights: Weights, version: int) -> Checked:
    """Read one file."""
    data = memoryview(path.read_bytes())
    try:
        update = parse(data)
        weights.check_layout(update)
        result, digest = SyncResult(update.state.version, len(data)), weights.digest()
        if digest == update.state.digest:
            return Checked(result, None, digest)
        if update.base and digest != update.base.digest:
            raise ValueError(_wrong_base(update.base.version, result.version, version))
        weights.check(update)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return Checked(result, update, digest)


def check_unchanged(checked: Checked, weights: Weights) -> None:
    """Raise ValueError if the weights are no longer those that a difference was checked against."""
    is_full = checked.update is not None and checked.update.base is None
    if not is_full and weights.digest() != checked.digest:
        raise ValueError(
            f"cannot apply version {checked.result.version}: the weights have changed since "
            "fetch(); the next version will come as a full copy"
        )


def _wrong_base(base: int, new: int, held: int) -> str:
    if held == base:
        reason = f"these weights have changed since version {held}, or are from another run"
    elif held == 0:
        reason = "these weights are not that version"
    else:
        reason = f"these weights are version {held}"
    return (
        f"it is the difference from version {base} to {new}, but {reason}; load a full copy, and "
        "then the files after it in order"
    )
