"""One of a sharded model's reductions: the reduce-scatter, or the all-reduce among replicas."""

from torch import Tensor

from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._hooks import fsdp_backward
from lpcoll.torch._hooks.calls import Call
from lpcoll.torch._hooks.routes import Route
from lpcoll.torch._hooks.shards import Layout
from lpcoll.torch._hooks.steps import Steps


class Stage:
    """Makes one call of a unit's flat buffer, in which each parameter is an array.

    Attributes:
        suffix: follows a parameter's name in the key of its residual.
        scatters: whether the buffer has a row for each rank, or else is one row.
    """

    def __init__(self, route: Route, steps: Steps, suffix: str, scatters: bool) -> None:
        self.route, self.suffix, self.scatters = route, suffix, scatters
        self._gradients = steps.gradients

    def expect(self, layout: Layout) -> None:
        """Have saved states bring the residuals of a buffer's parameters."""
        share = self.route.share
        for name, size in zip(layout.names, self._sizes(layout), strict=True):
            self._gradients.expect(name + self.suffix, size, share)

    def reduce(self, layout: Layout, x: Tensor, out: Tensor | None, op: str) -> None:
        """Reduce flat `x` into flat `out`, or else in place. It is exact if `layout` is empty."""
        gradients, share = self._gradients, self.route.share
        keys = [share.mark(name + self.suffix) for name in layout.names]
        codecs = [*map(gradients.codec_for, layout.names)]
        arrays = zip(keys, map(share.of, self._sizes(layout)), codecs, strict=True)
        residuals = gradients.feedback_for({k: (n, c) for k, n, c in arrays if n}, like=x)
        if not keys:
            keys, codecs = [""], [EXACT]
            layout = Layout.side_by_side({"": (x if out is None else out).numel()})

        nonce, feedback = gradients.nonce(keys[0]), [*map(residuals.get, keys)]
        if out is None:
            inputs = list(x.split(layout.widths.tolist()))
            call = Call("allreduce", keys[0], nonce, inputs, codecs, feedback, op)
        else:
            widths = [layout.widths]
            call = Call("reduce_scatter", keys[0], nonce, [x], codecs, feedback, op, [out], widths)
        gradients.counters.add(fsdp_backward.run(self.route, [call]), [self.route.baseline(call)])

    def _sizes(self, layout: Layout) -> list[int]:
        """Return for each parameter the values of which this rank sends its `Share`."""
        if self.scatters:
            return [count * self.route.share.parts for count in layout.counts(self.route.members)]
        return layout.counts([0])
