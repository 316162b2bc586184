"""`WeightSync`, which gives each call to the trainer's side or to a worker's."""

import os
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from lpcoll._arguments import int64
from lpcoll._communicator import Communicator
from lpcoll.torch._common import background
from lpcoll.torch._sync import worker
from lpcoll.torch._sync.files import write_atomically
from lpcoll.torch._sync.layout import Dtypes, layout_of, narrowed
from lpcoll.torch._sync.publisher import Publisher
from lpcoll.torch._sync.result import SyncResult
from lpcoll.torch._sync.shards import Trainer
from lpcoll.torch._sync.tensors import Model, named_tensors
from lpcoll.torch._sync.weights import Weights


class WeightSync:
    """Keeps the weights of inference workers equal to a trainer's, by sending what has changed.

    Creating one is not collective. An object serves one thread at a time.

    Args:
        model: a module, or a dict of named tensors, on the CPU or a GPU. Each call reads its
            `state_dict()`, or the dict, anew. Where the root has float32 and the workers bfloat16,
            they get its values rounded. The trainer's tensors may be DTensors, as under FSDP2; all
            its ranks then make the root's calls.
        comm: the root and the workers. The other ranks of a sharded trainer may be in it, or pass
            None. So does a program that uses only files.
        root: the trainer's rank in `comm`.
        dtype: on the trainer, what its float32 tensors are rounded to: `torch.bfloat16`,
            `torch.float16`, or a dict of dtypes by name. Only float16 and files need it.
        version: the version to count on from, for a trainer that resumes writing files.
    """

    def __init__(
        self,
        model: Model,
        comm: Communicator | None = None,
        root: int = 0,
        *,
        dtype: Dtypes = None,
        version: int = 0,
    ) -> None:
        narrowed(layout_of(named_tensors(model)), dtype)  # to refuse either at once
        self._version = int64("version", version)
        if self._version < 0:
            raise ValueError(f"version is {version}; give 0 or more")
        self._model, self._publisher = model, Publisher(dtype)
        self._fetch: Future[worker.Checked] | None = None
        self._comm: Communicator | None = None
        self.reconnect(comm, root)

    @property
    def version(self) -> int:
        """The last version that this rank made or applied; at first 0."""
        return self._version

    def reconnect(self, comm: Communicator | None, root: int = 0) -> None:
        """Go on with another communicator, as after a failure or to add workers. Not collective.

        The root keeps its copy of the last version, so workers that hold that get a difference.
        A fetch that has not been applied is dropped.
        """
        if comm is not None and not isinstance(comm, Communicator):
            raise TypeError(f"comm must be an lpcoll.Communicator, not {type(comm).__name__}")
        root = int64("root", root)
        if comm and not 0 <= root < comm.size:
            raise ValueError(f"root is {root}, but the ranks are 0 to {comm.size - 1}")
        if self._fetch and comm is self._comm:
            raise ValueError("a fetch has been started; apply() it first")
        self._comm, self._root, self._fetch = comm, root, None

    def broadcast(self, *, save: str | os.PathLike[str] | None = None) -> SyncResult:
        """Make a new version of the root's weights, and give it to every worker. Collective.

        A worker that does not hold the last version gets a full copy. If the call fails, a worker
        has either all of its old weights or all of the new ones.

        Args:
            save: a file to which the root then writes the difference, as `save` would.

        Raises:
            ValueError: on all ranks, if names, shapes or dtypes differ. The communicator goes on.
        """
        path = None if save is None else Path(save)
        trainer = Trainer(named_tensors(self._model))
        if not any(trainer.from_all(self._is_root)):
            comm, weights = self._worker_comm(), self._weights()
            background.wait(comm)
            weights.wait_for_gpus()
            return self._apply(worker.receive(comm, self._root, weights, self._version), weights)
        background.wait(self._comm)
        result, update = self._publisher.broadcast(trainer, self._comm, self._root, self._version)
        self._version = result.version
        trainer.together(lambda: write_atomically(path, update) if path and self._is_root else None)
        return result

    def fetch(self) -> None:
        """On a worker, start to receive the root's next `broadcast`, and return at once.

        The weights stay as they are until `apply`. Meanwhile the program may read them, and use
        the communicator.
        """
        comm, weights = self._worker_comm(), self._weights()
        receive = partial(worker.receive, comm, self._root, weights, self._version)
        self._fetch = background.start(receive, comm, in_order=True)

    def ready(self) -> bool:
        """Return whether the fetch has ended, so that `apply` will not wait."""
        return self._pending().done()

    def apply(self, *, verify: bool = True) -> SyncResult:
        """Wait for the fetch, and write what it brought into the weights. Raise if it has failed.

        Nothing may use the weights meanwhile. Ctrl-C takes effect before or after the writing.

        Args:
            verify: read the weights again first, and refuse a difference if they have changed since
                `fetch`. Without it the pause is shorter, and such a change goes unnoticed.
        """
        fetch = self._pending()
        if error := fetch.exception():
            self._fetch = None
            raise error
        try:
            weights = Weights(named_tensors(self._model, to_write=True))
            weights.wait_for_gpus()
            if verify:
                worker.check_unchanged(fetch.result(), weights)
            return self._apply(fetch.result(), weights)
        except Exception:
            self._fetch = None
            raise

    def save(self, path: str | os.PathLike[str], *, full: bool = False) -> SyncResult:
        """On the trainer, make a new version and write it to a file, whole or not at all.

        Args:
            path: the file, which is replaced if it exists.
            full: write a full copy, which any weights of this layout can load. The first version
                is always one; the others are by default differences from the one before.
        """
        path, trainer = Path(path), Trainer(named_tensors(self._model))
        has_root = any(trainer.from_all(self._is_root))
        if not has_root and self._comm:
            raise ValueError("only the trainer saves; a worker can load()")
        writes = self._is_root if has_root else trainer.is_first
        result = self._publisher.save(trainer, writes, self._version, path, full=full)
        self._version = result.version
        return result

    def load(self, path: str | os.PathLike[str]) -> SyncResult:
        """Apply a file that `save` or `broadcast` wrote. Loading it twice does no harm.

        Raises:
            ValueError: the file is cut off or corrupt, is for other tensors, or is a difference
                from other weights than these. Nothing has been written.
        """
        weights = self._weights()
        weights.wait_for_gpus()
        return self._apply(worker.read(Path(path), weights, self._version), weights)

    @property
    def _is_root(self) -> bool:
        return self._comm is not None and self._comm.rank == self._root

    def _worker_comm(self) -> Communicator:
        if self._comm is None:
            raise ValueError("there is no communicator; give one, or use save() and load()")
        if self._is_root:
            raise ValueError("the root cannot fetch; it calls broadcast()")
        return self._comm

    def _weights(self) -> Weights:
        if self._fetch:
            raise ValueError("a fetch has been started; apply() it first")
        return Weights(named_tensors(self._model, to_write=True))

    def _pending(self) -> Future[worker.Checked]:
        if self._fetch is None:
            raise ValueError("no fetch has been started; call fetch() first")
        return self._fetch

    def _apply(self, checked: worker.Checked, weights: Weights) -> SyncResult:
        done = partial(vars(self).update, _version=checked.result.version, _fetch=None)
        if checked.update is None:
            done()
        else:  # should a GPU or an allocation fail half way, the weights have no version
            weights.apply(checked.update, [partial(setattr, self, "_version", 0)], [done])
        return checked.result
