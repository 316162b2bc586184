"""One of a sharded model's reductions: the reduce-scatter, or the all-reduce among replicas."""

from collections.abc import Hashable

import numpy as np
from torch import Tensor

from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._hooks import fsdp_backward
from lpcoll.torch._hooks.calls import Call
from lpcoll.torch._hooks.meshes import Mesh
from lpcoll.torch._hooks.routes import Route
from lpcoll.torch._hooks.shards import Layout


class Stage:
    """Makes one call of a unit's flat buffer, in which each parameter is an array.

    Attributes:
        suffix: follows a parameter's name in the key of its residual.
        scatters: whether the buffer has a row for each rank, or else is one row.
    """

    def __init__(self, mesh: Mesh, route: Route, unit: Hashable, suffix: str) -> None:
        self.route, self.suffix, self.scatters = route, suffix, route is mesh.scatter
        self._mesh, self._unit, self._gradients = mesh, unit, mesh.gradients

    def expect(self, layout: Layout) -> None:
        """Have saved states bring the residuals of a buffer's parameters."""
        share = self.route.share
        for name, size in zip(layout.names, self._sizes(layout), strict=True):
            self._gradients.expect(name + self.suffix, size, share)

    def reduce(self, layout: Layout, x: Tensor, out: Tensor | None, op: str) -> None:
        """Reduce flat `x` into flat `out`, or else in place. It is exact if `layout` is empty."""
        gradients, mesh, route = self._gradients, self._mesh, self.route
        keys = [route.share.mark(name + self.suffix) for name in layout.names]
        codecs, widths = mesh.codecs_for(route, layout.names), layout.widths
        arrays = zip(keys, map(route.share.of, self._sizes(layout)), codecs, strict=True)
        residuals = gradients.feedback_for({k: (n, c) for k, n, c in arrays if n}, like=x)
        if not keys:
            keys, codecs, widths = [""], [EXACT], np.array([len(x if out is None else out)])

        call = Call(
            "reduce_scatter" if self.scatters else "allreduce",
            keys[0],
            gradients.nonce(keys[0]),
            [x] if self.scatters else list(x.split(widths.tolist())),
            codecs,
            [*map(residuals.get, keys)],
            op,
            out,
            widths if self.scatters else None,
            mesh.rider_for(route),
        )
        measures = gradients.counters.add(fsdp_backward.run(route, [call]), [route.baseline(call)])
        mesh.note_call(self._unit, route, layout.names, measures, op, call.rider)

    def _sizes(self, layout: Layout) -> list[int]:
        """Return for each parameter the values of which this rank sends its `Share`."""
        if self.scatters:
            return [count * self.route.share.parts for count in layout.counts(self.route.members)]
        return layout.counts([0])
