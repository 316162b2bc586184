"""Finds where an engine sums its gradients, and has those sums compressed.

A lossy process group would not do. DeepSpeed makes its groups itself, and uses each for weights
and norms as well, which only the calling method tells from gradients.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import deepspeed
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll.deepspeed._sums import GradientSums
from lpcoll.torch._common.arguments import check_options, keywords_of
from lpcoll.torch._hooks.counters import HookStats

# The methods that sum gradients and nothing else.
_GRADIENT_METHODS = {
    deepspeed.DeepSpeedEngine: ("allreduce_bucket",),  # stage 0, and stage 1's bfloat16 optimizer
    DeepSpeedZeroOptimizer: ("allreduce_bucket", "gradient_reduction_w_predivide"),
    DeepSpeedZeroOptimizer_Stage3: (
        "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads",
        "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_contiguous_grads",
    ),
}
_STEP_METHOD = "_take_model_step"
_MARK = "_lpcoll_compression"


class ZeroCompression:
    """What `compress` returns. It holds nothing that a checkpoint would need."""

    def __init__(self, engine: deepspeed.DeepSpeedEngine, sums: GradientSums) -> None:
        self._engine = engine
        self._sums = sums
        self._expects_sums = engine.seq_data_parallel_group.size() > 1

    def stats(self) -> HookStats:
        """Return this rank's bytes of gradients sent and saved, and the latest step's error.

        `steps` are the optimizer's.
        """
        return self._sums.counters.stats(self._engine.global_steps)

    def _summing(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with self._sums:
            return method(*arguments, **keywords)

    def _stepping(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self._sums.counters.end_step()
        if self._expects_sums and not self._sums.calls:
            self._expects_sums = False
            warnings.warn(
                "lpcoll has compressed no gradient in this step: DeepSpeed sums them in a way that "
                "is not served, as it does for DeepCompile and zero_quantized_gradients",
                stacklevel=2,
            )
        return method(*arguments, **keywords)


def compress(
    engine: deepspeed.DeepSpeedEngine, codec: str | Codec = "adaptive:bits=8", **options: Any
) -> ZeroCompression:
    """Quantize an engine's gradients from now on, on any backend. Every rank must call it alike.

    Weights, norms and all else that DeepSpeed sends stay exact, on its own process groups.

    Args:
        engine: the first of what `deepspeed.initialize` returns, at ZeRO stage 0 to 3.
        codec: for the gradients.
        **options: keywords of `lpcoll.Communicator`.

    Returns:
        An object whose `stats()` tell what was saved.
    """
    check_options(compress, options, keywords_of(Communicator))
    sums = GradientSums({"codec": Codec(codec), **options})
    _check_engine(engine)
    methods = [
        (owner, name)
        for owner in (engine, engine.optimizer)
        for kind, names in _GRADIENT_METHODS.items()
        if isinstance(owner, kind)
        for name in names
    ]
    for owner, name in [*methods, (engine, _STEP_METHOD)]:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"lpcoll cannot compress DeepSpeed {deepspeed.__version__}, whose "
                f"{type(owner).__name__} has no method {name}; it is tested with 0.20"
            )

    # Now, so that a bad option stops the job at its start. Experts' groups follow when first used.
    sums.communicator_for(engine.seq_data_parallel_group, engine.device)
    compression = ZeroCompression(engine, sums)
    for owner, name in methods:
        _wrap(owner, name, compression._summing)
    _wrap(engine, _STEP_METHOD, compression._stepping)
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
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
