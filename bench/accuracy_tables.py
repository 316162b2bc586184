"""Print a table of the accuracy study, or draw its plot. `make figures` puts them into docs/.

The first runs make 4 GB of gradients in build/gradients; see make_gradients.py for what that needs.
"""

import argparse
import bisect
import itertools
import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scenario import ROOT, markdown

import lpcoll
from lpcoll.bench._check import energy, relative_error
from lpcoll.bench._inputs import Gaussian, Recorded, read_tensors
from lpcoll.bench._simulation import Simulation

GRADIENTS = ROOT / "build/gradients"
SAMPLE = ROOT / "tests/data/distilgpt2-gradients.npy"
MODELS = ("distilgpt2", "distilbert", "resnet50", "vit")
GAUSSIAN_COUNT = 1 << 18


class Scaled(Recorded):
    """A file's rows, times a factor."""

    def __init__(self, path: Path, factor: float) -> None:
        super().__init__(str(path))
        self._factor = factor

    def values(self, rank: int, start: int, stop: int) -> np.ndarray:
        values = super().values(rank, start, stop)
        values *= self._factor
        return values


def recorded(
    model: str, ranks: int, *flags: str, separate: bool = False, factor: float = 1
) -> Simulation:
    """Return a model's gradients, made on first use."""
    path = GRADIENTS / f"{model}-{ranks}.npy"
    if not path.exists():
        GRADIENTS.mkdir(parents=True, exist_ok=True)
        script = Path(__file__).with_name("make_gradients.py")
        subprocess.run(
            [sys.executable, script, model, path, f"--ranks={ranks}", *flags],
            check=True,
            stdout=sys.stderr,
        )
    inputs = Scaled(path, factor)
    tensors = read_tensors(str(path.with_suffix(".tensors.json")), inputs.count)
    return Simulation(inputs, ranks, inputs.count, tensors, separate)


def gaussian(ranks: int = 4) -> Simulation:
    """Return independent normal values."""
    return Simulation(Gaussian(), ranks, GAUSSIAN_COUNT)


def sample() -> Simulation:
    """Return the gradients that the repository holds."""
    inputs = Recorded(str(SAMPLE))
    return Simulation(inputs, 4, inputs.count)


def every_input() -> Iterator[tuple[str, Simulation]]:
    """Yield each kind of data at 4 ranks. Only one is in memory at a time."""
    for model in MODELS:
        yield model, recorded(model, 4)
    yield "distilgpt2 sample", sample()
    yield "Gaussian", gaussian()


def figure(value: float | None) -> str:
    """Write an error to two or three digits."""
    if value is None:
        return ""
    return "overflow" if math.isinf(value) else f"{value:.3g}" if value >= 1e-4 else f"{value:.1e}"


def errors(data: Simulation, *codecs: str) -> list[float]:
    """Return the error of each codec with `direct`."""
    return [data.measure(codec, "direct").error for codec in codecs]


def algorithms() -> str:
    """int8 on Gaussian data, as the ranks grow."""
    inputs = {ranks: gaussian(ranks) for ranks in (2, 4, 16, 64)}
    lines = [
        [f"`{name}`", *(figure(data.measure("int8", name).error) for data in inputs.values())]
        for name in ("direct", "tree", "doubling", "ring")
    ]
    return markdown(["Algorithm", *(f"{ranks} ranks" for ranks in inputs)], lines)


def codecs() -> str:
    """Adaptive widths against fixed ones."""
    lines = []
    for name, data in every_input():
        line = [name, *map(figure, errors(data, "bf16"))]
        for bits in (8, 4):
            fixed, adaptive = errors(data, f"int{bits}", f"adaptive:bits={bits}")
            line += [figure(fixed), figure(adaptive), f"{adaptive / fixed:.2f}"]
        lines.append(line)
    titles = ["`int8`", "`adaptive:bits=8`", "Ratio", "`int4`", "`adaptive:bits=4`", "Ratio"]
    return markdown(["Input", "`bf16`", *titles], lines)


def tensors() -> str:
    """The worst tensor of each model, in one flat array and in a list."""
    compared = ("int8", "adaptive:bits=8", "int4", "adaptive:bits=4")
    lines = []
    for model, separate in itertools.product(MODELS, (False, True)):
        data = recorded(model, 4, separate=separate)
        rows = [data.measure(codec, "direct") for codec in compared]
        labels = [model, "a list" if separate else "one array", f"`{rows[1].worst_tensor}`"]
        lines.append([*labels, *(figure(row.worst_tensor_error) for row in rows)])
    titles = ["Model", "Reduced as", f"Worst tensor of `{compared[1]}`"]
    return markdown([*titles, *(f"`{codec}`" for codec in compared)], lines, 3)


def tolerance() -> str:
    """What tol= spends, beside the bits= that gives the same error."""
    lines = []
    for name, data in (("distilgpt2 sample", sample()), ("Gaussian", gaussian())):
        norms = sum(math.sqrt(energy(row)) for row in data.rows) / math.sqrt(energy(data.sum))
        for limit in (1e-1, 1e-2, 1e-3):
            row = data.measure(f"adaptive:tol={limit}", "direct")
            used = f"{row.error / (limit * norms):.2f}"
            spent = [f"{row.bits_per_value:.2f}", bits_for(data, row.error)]
            lines.append([name, limit, figure(row.error), used, *spent])
    titles = [
        "Input",
        "`tol`",
        "Error",
        "Share of the bound",
        "Bits spent",
        "`bits=` for that error",
    ]
    return markdown(titles, lines)


def bits_for(data: Simulation, error: float) -> str:
    """Return the fewest bits, in tenths, with which `adaptive` is at least as accurate."""
    choices = [tenths / 10 for tenths in range(20, 121)]
    index = bisect.bisect(choices, 0, key=lambda b: errors(data, f"adaptive:bits={b}")[0] <= error)
    return f"{choices[index]:.1f}" if index < len(choices) else "over 12"


def estimate() -> str:
    """What stats() reports, over the true error."""
    cases = list(itertools.product((sample(), gaussian(16)), ("direct", "ring", "tree")))
    lines = []
    for codec in ("bf16", "e4m3", "int8", "int4", "adaptive:bits=8", "adaptive:tol=0.01"):
        rows = [data.measure(codec, algorithm) for data, algorithm in cases]
        lines.append([f"`{codec}`", *(f"{row.estimate / row.error:.2f}" for row in rows)])
    titles = [
        f"{name}, `{a}`" for name in ("Sample", "Gaussian") for a in ("direct", "ring", "tree")
    ]
    return markdown(["Codec", *titles], lines)


def bias() -> str:
    """The slope and the estimate on 64 ranks that share a signal."""
    signal, *noise = np.random.default_rng(0).standard_normal((65, 1 << 16), np.float32)
    inputs = {"The signal": [signal] * 64, "Plus as much noise": [signal + n for n in noise]}
    names = ("direct", "tree", "ring")
    lines = []
    for (label, rows), codec in itertools.product(
        inputs.items(), ("adaptive:bits=4", "int4", "mxfp4", "nvfp4", "e4m3", "int8")
    ):
        exact = np.stack(rows).sum(axis=0, dtype=np.float64)
        lines.append([label, f"`{codec}`"])
        for name in names:
            result, stats = lpcoll.simulate(rows, codec, name, stats=True)
            error = relative_error(energy(result - exact), energy(exact))
            slope = result @ exact / energy(exact)
            lines[-1].append(f"{slope:.3f}, {stats.relative_error / error:.2f}")
    return markdown(["Each rank has", "Codec", *(f"`{name}`" for name in names)], lines, 2)


def averaging() -> str:
    """The error of the mean of 200 calls on one input."""
    data = sample()
    lines = []
    for base, way in itertools.product(
        ("int4", "adaptive:bits=4"), ("nearest", "stochastic", "dither", "error feedback")
    ):
        fed_back = way == "error feedback"
        codec = base if fed_back else f"{base}:rounding={way}"
        feedback = [lpcoll.ErrorFeedback() for _ in data.rows] if fed_back else None
        results = [data.reduce(codec, "direct", call=n, feedback=feedback)[0] for n in range(200)]
        one, mean = (
            relative_error(energy(result - data.sum), energy(data.sum))
            for result in (results[0], np.mean(results, axis=0, dtype=np.float64))
        )
        lines.append([f"`{base}`", way, figure(one), figure(mean), f"{mean / one:.3f}"])
    return markdown(["Codec", "Rounding", "One call", "Mean of 200", "Ratio"], lines, 2)


def refinement() -> str:
    """Two passes of a narrow format against one of a wide format."""
    inputs = (sample(), gaussian())
    lines = []
    for pair in (
        ("int4:refine=1", "int8:block=32"),
        ("int8:refine=1", "int16:block=32"),
        ("e4m3:refine=1", "e4m11:block=32"),
        ("adaptive:bits=4:refine=1", "adaptive:bits=8"),
    ):
        for codec in pair:
            rows = [data.measure(codec, "direct") for data in inputs]
            bits = f"{rows[0].bits_per_value:.2f}"
            lines.append([f"`{codec}`", bits, *(figure(row.error) for row in rows)])
    return markdown(["Codec", "Bits", "distilgpt2 sample", "Gaussian"], lines)


def aps() -> str:
    """Auto Precision Scaling against a plain cast, tensor by tensor."""
    lines = []
    for model, shift in (("distilgpt2", 0), ("resnet50", 0), ("resnet50", -12), ("resnet50", 12)):
        data = recorded(model, 4, separate=True, factor=2.0**shift)
        label = f"{model}, times 2^{shift}" if shift else model
        for name in ("e5m2", "e4m3", "e3m0"):
            found = errors(data, f"{name}:scale=none", f"{name}:scale=aps", name)
            lines.append([label, f"`{name}`", *map(figure, found)])
    return markdown(["Gradients", "Format", "`scale=none`", "`scale=aps`", "Per block"], lines, 2)


def scale() -> str:
    """256 ranks, as 16 hosts of 16."""
    hosts = [rank // 16 for rank in range(256)]
    gradients = recorded("distilgpt2", 256, "--batch=1", "--values=1048576", separate=True)
    lines = []
    for name, data in (("distilgpt2", gradients), ("Gaussian", gaussian(256))):
        for codec in ("bf16", "int8", "adaptive:bits=8", "e5m2:scale=aps", "e4m3:scale=aps"):
            rows = [data.measure(codec, a, hosts=hosts) for a in ("ring", "hierarchical", "direct")]
            lines.append([name, f"`{codec}`", *(figure(row.error) for row in rows)])
    return markdown(["Input", "Codec", "`ring`", "`hierarchical`", "`direct`"], lines, 2)


def accumulation() -> str:
    """The paper's question: sums kept in the narrow format, at 256 ranks."""
    data, hosts = gaussian(256), [rank // 16 for rank in range(256)]
    ways = ("low", "kahan", "wide")
    lines = []
    for name, algorithm in itertools.product(("e5m2", "e4m3"), ("direct", "hierarchical")):
        rows = [
            data.measure(f"{name}:scale=aps", algorithm, hosts=hosts, accumulate=w) for w in ways
        ]
        lines.append(
            [f"`{name}:scale=aps`", f"`{algorithm}`", *(figure(row.error) for row in rows)]
        )
    return markdown(["Codec", "Algorithm", *(f"`{way}`" for way in ways)], lines, 2)


def error_against_bits(image: str) -> None:
    """Each family of codecs on two models and on Gaussian data."""
    families = {
        "adaptive": [f"adaptive:bits={bits}" for bits in (3, 4, 6, 8, 10)],
        "intN": [f"int{bits}" for bits in (3, 4, 6, 8, 10)],
        "mxfp4, mxfp8": ["mxfp4", "mxfp8"],
        "e4m3": ["e4m3"],
        "bf16": ["bf16"],
    }
    drawing = Figure(figsize=(9, 3.2), layout="constrained")
    inputs = {"distilgpt2 sample": sample(), "resnet50": recorded("resnet50", 4)}
    panels = drawing.subplots(1, 3, sharey=True)
    for axes, (name, data) in zip(panels, (inputs | {"Gaussian": gaussian()}).items(), strict=True):
        for (label, family), marker in zip(families.items(), "os^Dv", strict=True):
            rows = [data.measure(codec, "direct") for codec in family]
            points = [row.bits_per_value for row in rows], [row.error for row in rows]
            axes.plot(*points, marker=marker, markersize=4, label=label)
        axes.set(title=name, xlabel="bits per value", yscale="log", xticks=range(4, 17, 4))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("relative error")
    drawing.legend(
        *panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    drawing.savefig(image, dpi=100)


TABLES = (
    codecs,
    tensors,
    algorithms,
    scale,
    tolerance,
    estimate,
    bias,
    averaging,
    refinement,
    aps,
    accumulation,
)


def main() -> None:
    """Make the one figure that is named."""
    tables = {make.__name__: make for make in TABLES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*tables, error_against_bits.__name__])
    parser.add_argument("--plot", metavar="FILE", help="where to draw error_against_bits")
    flags = parser.parse_args()
    if (flags.name in tables) == bool(flags.plot):
        parser.error("--plot FILE goes with error_against_bits, and with nothing else")
    if flags.plot:
        error_against_bits(flags.plot)
    else:
        print(tables[flags.name]())


if __name__ == "__main__":
    main()
