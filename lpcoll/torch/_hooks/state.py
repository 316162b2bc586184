"""What lpcoll keeps for one model: codecs, residuals, statistics and communicators."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from lpcoll._codec import Codec
from lpcoll._communicator import Communicator
from lpcoll._precision.report import Report
from lpcoll._precision.setting import Auto, Setting, as_users_see
from lpcoll.torch._common.arguments import check_options, checked_codec, checked_count, keywords_of
from lpcoll.torch._common.policy import pin_codecs
from lpcoll.torch._common.states import auto_field, check_state
from lpcoll.torch._hooks import models
from lpcoll.torch._hooks.buckets import BucketReducer
from lpcoll.torch._hooks.connect import open_routes
from lpcoll.torch._hooks.counters import HookStats
from lpcoll.torch._hooks.gradients import Gradients

_FORMAT_VERSION = 1
_FIELDS = ("rank", "size", "steps", "codec", "loss_scale", "residuals")


class HookState:
    """How one model's gradients are compressed. Creating one is collective.

    `compress` makes and installs one. For DDP, so does
    `model.register_comm_hook(HookState(model), hook)`.

    Args:
        model: any that `compress` takes.
        codec: for the gradients, but for the exceptions that the keywords below make. With
            "auto", each parameter gets the fewest bits that add at most 2% to its variance.
        error_feedback: whether to add what one step rounds away to the next.
        overrides: codecs by parameter name, with shell wildcards; the first match counts.
        exact_below: parameters with fewer values stay exact, unless `overrides` names them.
        warmup_steps: the number of steps, from the first, in which everything stays exact.
        grad_scaler: a `GradScaler`, so that residuals follow the loss scale when it grows.
        **options: keywords of `lpcoll.Communicator`. `timeout` defaults to the process group's,
            and `transport` may be "process_group" too, for the model's own group to carry the
            compressed bytes. On NCCL, "auto" takes that where the codec allows.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        codec: str | Codec = "adaptive:bits=8",
        error_feedback: bool = False,
        *,
        overrides: Mapping[str, str | Codec] | None = None,
        exact_below: int = 4096,
        warmup_steps: int = 0,
        grad_scaler: torch.amp.GradScaler | None = None,
        **options: Any,
    ) -> None:
        check_options(HookState, options, keywords_of(Communicator))
        model = models.unwrap(model)
        if ddp := models.ddp_of(model):
            models.check_ddp(ddp)
        models.check_devices(model)
        if not isinstance(error_feedback, bool):
            raise TypeError(f"error_feedback must be True or False, not {error_feedback!r}")
        if grad_scaler is not None and not hasattr(grad_scaler, "get_scale"):
            raise TypeError(f"grad_scaler must be a GradScaler, not {type(grad_scaler).__name__}")
        sizes, aliases = models.parameters_of(model)
        exact_below = checked_count("exact_below", exact_below)
        self._gradients = Gradients(
            checked_codec(codec, error_feedback),
            pin_codecs(sizes, aliases, overrides or {}, exact_below, error_feedback),
            checked_count("warmup_steps", warmup_steps),
            error_feedback,
            grad_scaler,
        )
        self._place = dist.get_rank(), dist.get_world_size()
        self._communicator_options = options
        self._buckets: BucketReducer | None = None
        if ddp:
            mesh, device = [ddp.process_group], ddp._module_parameters[0].device
            reduced = [each.numel() for each in ddp._module_parameters if each.requires_grad]
            clock = self._gradients.counters.clock
            (route,) = open_routes(mesh, device, options, model=model, sizes=reduced, clock=clock)
            parameters = models.named_parameters(model)
            self._buckets = BucketReducer(ddp, parameters, route, self._gradients)

    @property
    def codec(self) -> Codec | str:
        """The gradients' codec; `auto` is a string. Set it between steps, alike on every rank."""
        return as_users_see(self._gradients.codec)

    @codec.setter
    def codec(self, codec: str | Codec) -> None:
        self._gradients.codec = self._checked(codec)

    def _checked(self, codec: str | Codec) -> Setting:
        return self._gradients.checked(checked_codec(codec, self._gradients.error_feedback))

    def stats(self) -> HookStats:
        """Return this rank's bytes, its waiting, and the latest step's error, once that is done."""
        return self._gradients.counters.stats(self._gradients.steps)

    def report(self) -> Report:
        """Return each parameter's bits, error and added variance. This is not collective.

        A step's figures reach all ranks with the next step's gradients.
        """
        return self._gradients.monitor.report()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of this rank's state. With error feedback or `auto`, each has its own."""
        gradients = self._gradients
        self.stats()  # which raises if the latest step has failed on the GPU
        loss_scale, residuals = gradients.feedback.save()
        return {
            "version": _FORMAT_VERSION,
            **auto_field(gradients.monitor.save(*self._place) if gradients.has_auto else None),
            "rank": self._place[0],
            "size": self._place[1],
            "steps": gradients.steps,
            "codec": str(gradients.codec),
            "loss_scale": loss_scale,
            "residuals": residuals,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue, with its codec, from a `state_dict` of this or an earlier release."""
        check_state(state, _FORMAT_VERSION, *_FIELDS)
        gradients = self._gradients
        # All are checked before any is assigned, so that a bad state changes nothing.
        codec, steps = self._checked(state["codec"]), checked_count("steps", state["steps"])
        monitor = gradients.monitor
        if gradients.has_auto or isinstance(codec, Auto):  # otherwise no result depends on it
            monitor = monitor.restored(state.get("auto"), *self._place)
        gradients.feedback.load(float(state["loss_scale"]), self._read_residuals(state))
        gradients.codec, gradients.steps, gradients.counters.monitor = codec, steps, monitor

    def _read_residuals(self, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        if not self._gradients.error_feedback:
            if state["residuals"]:
                warnings.warn(
                    "error_feedback is off, so the saved residuals are dropped", stacklevel=3
                )
            return {}
        # Even with no residuals in sight: torch.distributed.checkpoint loses them on the way.
        if (state["rank"], state["size"]) != self._place:
            warnings.warn(
                f"rank {self._place[0]} of {self._place[1]} drops the residuals of rank "
                f"{state['rank']} of {state['size']}; to resume bit for bit, save and load one "
                "state_dict() on each rank",
                stacklevel=3,
            )
            return {}
        owned = [self._gradients.owns_residual(k, r.numel()) for k, r in state["residuals"].items()]
        if not all(owned):
            warnings.warn(
                f"rank {self._place[0]} drops the saved residuals, which are for other shards of "
                "the gradients; to resume bit for bit, keep the backend and each host's ranks",
                stacklevel=3,
            )
            return {}
        residuals = {
            key: r.detach().cpu().flatten().clone() for key, r in state["residuals"].items()
        }
        if not all(r.dtype == torch.float32 and r.isfinite().all() for r in residuals.values()):
            raise ValueError("the state is damaged: its residuals must be finite float32 arrays")
        return residuals

    def __reduce__(self) -> tuple[Any, ...]:
        # DDP lists its hooks among its attributes, so pickling or copying the model comes here.
        # The copy has no hook installed, and connections cannot be copied.
        return dict, (self.state_dict(),)
