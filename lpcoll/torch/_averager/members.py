"""The ranks that take part in rounds: a fixed set, or one that loses and admits ranks.

An elastic round ends in a barrier, so if any rank has ended it, all have its result. After a
failure, the survivors keep the round if all of them have that result, and otherwise repeat it.
Between rounds a thread joins in their `shrink`, so that nobody waits for a rank that is training.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from lpcoll._communicator import Communicator
from lpcoll._errors import Error, MismatchError, PeerError, TimeoutError
from lpcoll.torch._common import background

Attempt = Callable[[Communicator], None]

_MOST_FAILURES = 10  # in a row that lose no rank, as when a minority waits for the others
_SHRINK_SECONDS = 15.0  # for which closing waits; `shrink` gives up on a silent rank after 10

_logger = logging.getLogger("lpcoll")


class Members:
    """The ranks of one communicator. A failure is final."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm

    def run(self, attempt: Attempt, *, is_first: bool = False) -> None:
        """Make a round's collective calls."""
        attempt(self.comm)

    def close(self) -> None:
        """Leave, and end any round that is in progress."""
        self.comm.close()


class ElasticMembers(Members):
    """Replaces its communicator whenever ranks are lost or admitted."""

    def __init__(self, comm: Communicator) -> None:
        self._lock = threading.Lock()  # held by the thread that uses the communicator
        self._shrinking = threading.RLock()
        self._is_in_round = False
        self._is_closed = False
        self._failure: Exception | None = None
        self.comm = comm

    def run(self, attempt: Attempt, *, is_first: bool = False) -> None:
        """Admit those who wait, and repeat `attempt` until it has succeeded on all members.

        Args:
            attempt: must end in a collective.
            is_first: whether the communicator is as it was given. A newcomer then finds the others
                just past their `grow`.
        """
        self._is_in_round = True
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                self._repeat(attempt, is_first)
            except BaseException as error:
                self._leave(error)
                raise
            finally:
                self._is_in_round = False

    def close(self) -> None:
        """Leave, but not in the middle of a `shrink`, which would keep the others waiting."""
        is_locked = self._shrinking.acquire(timeout=_SHRINK_SECONDS)
        self._is_closed = True
        self.comm.close()
        if is_locked:
            self._shrinking.release()

    def _repeat(self, attempt: Attempt, is_first: bool) -> None:
        is_newcomer = is_first and self.comm.rank in self.comm.new_ranks
        if is_first:
            self._watch()
        failures = 0
        while True:
            calls = None
            try:
                if not is_first:
                    self._move_to(self.comm.grow())
                attempt(self.comm)
                calls = self.comm.stats().calls
                self.comm.barrier()
                return
            except (MismatchError, PeerError, TimeoutError) as error:
                # Members outlast a newcomer that makes other calls than theirs.
                if isinstance(error, MismatchError) and (is_newcomer or not self.comm.new_ranks):
                    raise
                size = self.comm.size
                if self._recover(error, calls, is_overdue=isinstance(error, TimeoutError)):
                    return
                is_first, failures = False, failures + 1 if self.comm.size == size else 0
                if failures == _MOST_FAILURES:
                    raise

    def _recover(
        self, error: Exception, calls: int | None = None, *, is_overdue: bool = False
    ) -> bool:
        """Go on with the survivors. Return whether all of them had finished so many `calls`.

        If the round is overdue on any rank, those that have not come to it leave.
        """
        self._shrink(error)
        is_kept = calls is not None and self.comm.completed >= calls
        while True:
            mine = np.array([self._is_in_round, is_overdue, is_kept], np.uint8)
            everyones = np.empty((self.comm.size, mine.size), np.uint8)
            try:
                in_round, overdue, kept = self.comm.allgather(mine, everyones, codec="exact").T
                break
            except (PeerError, TimeoutError) as another:
                self._shrink(another)
        # As in `shrink`, by which the others then go on.
        is_quorum = 2 * int(in_round.sum()) + int(in_round[0]) > self.comm.size
        if overdue.any() and not kept.any() and is_quorum and not in_round[self.comm.rank]:
            reason = "the others waited for it for longer than their timeout"
            raise TimeoutError(_left_out(reason), self.comm.rank)
        return is_kept

    def _shrink(self, cause: Exception) -> None:
        try:
            with self._shrinking:
                self._move_to(self.comm.shrink())
        except Error as error:
            raise type(error)(_left_out(str(error)), error.rank) from cause
        if lost := self.comm.lost_ranks:
            _logger.warning(
                "lpcoll: averaging goes on as rank %d of %d, without the former ranks %s: %s",
                *(self.comm.rank, self.comm.size, lost, str(cause).partition("\n")[0]),
            )

    def _move_to(self, comm: Communicator) -> None:
        if comm is self.comm:
            return
        self.comm = comm
        if self._is_closed:  # by another thread, while this one was being made
            comm.close()
        else:
            self._watch()

    def _watch(self) -> None:
        background.start(partial(self._recover_between_rounds, self.comm), self)

    def _recover_between_rounds(self, comm: Communicator) -> None:
        failure = comm._handle.wait_for_failure()
        if failure is None:
            return
        with self._lock:
            if comm is not self.comm or self._is_closed:
                return
            try:
                if not isinstance(failure, MismatchError | PeerError | TimeoutError):
                    raise failure  # this rank has aborted, or hit a limit
                self._recover(failure)
            except Exception as error:
                self._leave(error)

    def _leave(self, error: BaseException) -> None:
        interrupted = Error(_left_out("a round was interrupted"))
        self._failure = error if isinstance(error, Exception) else interrupted
        self.close()


def _left_out(reason: str) -> str:
    return (
        f"this rank no longer takes part in averaging: {reason}\nIts model and state_dict() are "
        "intact. If the others go on, make a new Averager with Communicator.join(address)"
    )
