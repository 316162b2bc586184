"""Finds where an engine sums its gradients, and has those sums compressed.

A lossy process group would not do. DeepSpeed makes its groups itself, and uses each for weights
and norms as well, which only the calling method tells from gradients.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import deepspeed
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._precision.report import Report
from lpcoll._precision.setting import Auto, parse_setting
from lpcoll.deepspeed._borders import Extents, Pieces, side_by_side, size_of
from lpcoll.deepspeed._sums import GradientSums
from lpcoll.torch._common.arguments import check_options, keywords_of
from lpcoll.torch._common.states import check_state
from lpcoll.torch._groups import gather_objects
from lpcoll.torch._hooks.counters import HookStats

# The methods that sum gradients and nothing else, and those of `ZeroCompression` that wrap them.
_GRADIENT_METHODS = {
    # Stage 0, and stage 1's bfloat16 optimizer.
    deepspeed.DeepSpeedEngine: {"allreduce_bucket": "_summing_tensors"},
    DeepSpeedZeroOptimizer: {
        "average_tensor": "_within_bucket",
        "allreduce_bucket": "_summing_tensors",
        "gradient_reduction_w_predivide": "_summing_tensors",
    },
    DeepSpeedZeroOptimizer_Stage3: {
        "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads": "_scattering",
        "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_contiguous_grads": "_summing_bucket",
    },
}
_STEP_METHOD = "_take_model_step"
_STATE_KEY, _STATE_VERSION = "lpcoll", 1  # in a checkpoint's client state
_Call = functools.partial[Any]  # a method of DeepSpeed's, with its arguments
_MARK = "_lpcoll_compression"


class ZeroCompression:
    """What `compress` returns. The engine's checkpoints hold all that it needs."""

    def __init__(self, engine: deepspeed.DeepSpeedEngine, sums: GradientSums) -> None:
        self._engine = engine
        self._sums = sums
        self._bucket: Extents | None = None  # while stage 1 or 2 sums parts of one
        self._expects_sums = engine.seq_data_parallel_group.size() > 1

    def stats(self) -> HookStats:
        """Return this rank's bytes of gradients sent and saved, and the latest step's error.

        `steps` are the optimizer's.
        """
        return self._sums.counters.stats(self._engine.global_steps)

    def report(self) -> Report:
        """Return each parameter's bits, error and added variance. This is not collective.

        A step's figures reach all ranks with the next step's gradients.
        """
        return self._sums.counters.monitor.report()

    # ---- Sums ----

    def _summing(self, call: _Call, pieces: Callable[[int], Pieces]) -> Any:
        self._sums.pieces = pieces
        with self._sums:
            return call()

    def _summing_tensors(self, call: _Call) -> Any:
        engine, (tensors, *_) = self._engine, call.args
        extents = self._bucket or Extents.of_model(engine.module.parameters(), engine.optimizer)
        pieces = extents.pieces([tensors] if isinstance(tensors, Tensor) else tensors)
        return self._summing(call, lambda ranks: pieces)

    def _within_bucket(self, call: _Call) -> Any:
        """Gradients that were in the bucket before still point into it, so ask what is in it."""
        optimizer, (bucket, dtype, *_) = self._engine.optimizer, call.args
        places = optimizer.ipg_buckets[dtype].params
        parameters = [optimizer.bit16_groups[group][index] for group, index, _ in places]
        self._bucket = Extents.of_bucket(bucket, parameters)
        try:
            return call()
        finally:
            self._bucket = None

    def _summing_bucket(self, call: _Call) -> Any:
        parameters = self._engine.optimizer.ipg_buckets[call.args[1]].params
        return self._summing(call, lambda ranks: [(each, size_of(each)) for each in parameters])

    def _scattering(self, call: _Call) -> Any:
        return self._summing(call, functools.partial(side_by_side, call.args[0]))

    # ---- Steps and checkpoints ----

    def _stepping(self, call: _Call) -> Any:
        self._sums.begin_at(self._engine.global_steps + 1)
        self._sums.end_step()
        if self._expects_sums and not self._sums.calls:
            self._expects_sums = False
            warnings.warn(
                "lpcoll has compressed no gradient in this step: DeepSpeed sums them in a way that "
                "is not served, as it does for DeepCompile and zero_quantized_gradients",
                stacklevel=2,
            )
        return call()

    def _saving(self, call: _Call) -> Any:
        """Every rank has measures of its own on their way, and only some write the client state."""
        group, sums = self._engine.seq_data_parallel_group, self._sums
        mine = {
            "auto": sums.counters.monitor.save(group.rank(), group.size()),
            "measured": [(ranks, sorted(indices)) for ranks, indices in sums.measured.items()],
        }
        state = {
            "version": _STATE_VERSION,
            "ranks": gather_objects(group, self._engine.device, mine),
        }
        bound = inspect.signature(call.func).bind(*call.args, **call.keywords)
        given = bound.arguments.get("client_state") or {}
        bound.arguments["client_state"] = {**given, _STATE_KEY: state}
        return call.func(*bound.args, **bound.kwargs)

    def _loading(self, call: _Call) -> Any:
        path, client_state = call()
        group, sums = self._engine.seq_data_parallel_group, self._sums
        if path is None:
            return path, client_state
        mine: dict[str, Any] = {"auto": None, "measured": ()}
        if state := client_state.pop(_STATE_KEY, None):
            check_state(state, _STATE_VERSION, "ranks")
            mine = state["ranks"][group.rank()] if len(state["ranks"]) == group.size() else mine
        monitor = sums.counters.monitor.restored(mine["auto"], group.rank(), group.size())
        sums.counters.monitor = monitor
        sums.measured = {tuple(ranks): set(indices) for ranks, indices in mine["measured"]}
        sums.begin_at(self._engine.global_steps)
        return path, client_state


def compress(
    engine: deepspeed.DeepSpeedEngine, codec: str | Codec = "adaptive:bits=8", **options: Any
) -> ZeroCompression:
    """Quantize an engine's gradients from now on, on any backend. Every rank must call it alike.

    Weights, norms and all else that DeepSpeed sends stay exact, on its own process groups.

    Args:
        engine: the first of what `deepspeed.initialize` returns, at ZeRO stage 0 to 3.
        codec: for the gradients, or "auto". Parameters of fewer than 4,096 values stay exact.
        **options: keywords of `lpcoll.Communicator`.

    Returns:
        An object whose `stats()` tell what was saved, and whose `report()` what that cost.
    """
    check_options(compress, options, keywords_of(Communicator))
    setting = parse_setting(codec)
    _check_engine(engine)
    methods = [
        (owner, name, wrapper)
        for owner in (engine, engine.optimizer)
        for kind, wrappers in _GRADIENT_METHODS.items()
        if isinstance(owner, kind)
        for name, wrapper in wrappers.items()
    ]
    methods += [(engine, _STEP_METHOD, "_stepping"), (engine, "load_checkpoint", "_loading")]
    if isinstance(setting, Auto):
        methods.append((engine, "save_checkpoint", "_saving"))
    for owner, name, _ in methods:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"lpcoll cannot compress DeepSpeed {deepspeed.__version__}, whose "
                f"{type(owner).__name__} has no method {name}; it is tested with 0.20"
            )

    names = {parameter: name for name, parameter in engine.module.named_parameters()}
    sums = GradientSums(setting, names, {"codec": "exact", **options})
    sums.counters.clock.device = engine.device
    sums.begin_at(engine.global_steps)
    # Now, so that a bad option stops the job at its start. Experts' groups follow when first used.
    sums.communicator_for(engine.seq_data_parallel_group, engine.device)
    compression = ZeroCompression(engine, sums)
    for owner, name, wrapper in methods:
        _wrap(owner, name, getattr(compression, wrapper))
    setattr(engine, _MARK, compression)
    return compression


def _check_engine(engine: Any) -> None:
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise TypeError(
            "pass the engine, the first of what deepspeed.initialize returns, not a "
            f"{type(engine).__name__}"
        )
    if hasattr(engine, _MARK):
        raise ValueError("the engine is compressed already; call compress once for each engine")


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """On the instance, so that the program's other engines stay as they are."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(functools.partial(method, *arguments, **keywords))

    setattr(owner, name, wrapped)
