"""Check that the C sources form layers: a folder includes only those below it, with no cycle."""

import argparse
import graphlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# From the top down. Folders on one line are independent of each other.
LAYERS = [
    ["api"],
    ["p2p", "sim", "exchange"],
    ["engine"],
    ["cuda"],
    ["reduce"],
    ["call", "telemetry"],
    ["link"],
    ["control"],
    ["bootstrap"],
    ["transport", "schedule", "codec"],
    ["base"],
    ["include"],
]
DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')


class Include(NamedTuple):
    """Both paths start at the root of the sources."""

    source: Path
    line: int
    header: Path

    def __str__(self) -> str:
        return f"{self.source}:{self.line}: includes {self.header}"


def includes_of(root: Path, source: Path) -> Iterator[Include]:
    """Yield the includes that the compiler finds under the root."""
    for number, line in enumerate((root / source).read_text().splitlines(), 1):
        if match := INCLUDE.match(line):
            paths = (
                (root / start / match[1]).resolve() for start in (source.parent, "", "include")
            )
            header = next((path for path in paths if path.is_file()), None)
            if header and header.is_relative_to(root):
                yield Include(source, number, header.relative_to(root))


def against_the_order(includes: list[Include]) -> Iterator[str]:
    for include in includes:
        user, used = include.source.parts[0], include.header.parts[0]
        if user != used and user in DEPTH and used in DEPTH and DEPTH[used] <= DEPTH[user]:
            relation = "beside" if DEPTH[used] == DEPTH[user] else "above"
            yield f"{include}, but {used}/ is {relation} {user}/"


def cycles(includes: list[Include]) -> Iterator[str]:
    """Yield the cycles within a layer's folder. x.c and x.h are one module."""
    graph: dict[Path, dict[Path, Include]] = defaultdict(dict)
    for include in includes:
        user, used = include.source.with_suffix(""), include.header.with_suffix("")
        if user != used and user.parts[0] == used.parts[0]:
            graph[user][used] = include
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            modules = error.args[1]
        # Taking its includes out of the graph uncovers the next cycle.
        steps = [graph[user].pop(used) for used, user in itertools.pairwise(modules)]
        yield "\n    ".join(["a cycle of modules:", *map(str, reversed(steps))])


def violations(root: Path) -> Iterator[str]:
    files = sorted(path for path in root.rglob("*") if path.suffix in (".c", ".h", ".cu"))
    sources = [path.relative_to(root) for path in files]
    if not sources:
        yield f"{root} has no C sources"
    for name in sorted({source.parts[0] for source in sources} - DEPTH.keys()):
        yield f"{name} is in no layer; see LAYERS in {Path(__file__).name}"
    includes = [include for source in sources for include in includes_of(root, source)]
    yield from against_the_order(includes)
    yield from cycles(includes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder that holds the layers")
    found = list(violations(parser.parse_args().root.resolve()))
    for violation in found:
        print(violation, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
