"""Measure the prices in native/sim/prices.c, and show them beside those that the model has.

Needs Open MPI. Each price is solved from the time of a call that does little else.
"""

import argparse

import scenario
from _lpcoll import lib

BYTES = 32 << 20
IN_CACHE = 1 << 18  # values


def seconds(ranks: int, size: int, *flags: str) -> list[float]:
    """Return the time of each case."""
    launcher = scenario.mpirun(ranks, "--bind-to", "none")
    run = scenario.benchmark(launcher, [*scenario.sizes(str(size)), "-n", "41", *flags])
    return [row["seconds"] for row in run["rows"]]


def measure() -> dict[str, tuple[float, str]]:
    """Return each price, and the call that it is from."""
    exact = ["--codec", "exact", "--algorithm", "direct", "--transport", "shm,tcp"]
    shm, tcp = seconds(2, BYTES, *exact)
    moved_byte = shm / BYTES / 2  # a rank adds or stores the array once, and sends it once
    tiny_shm, tiny_tcp = seconds(2, 8, *exact)  # two frames out, and two in
    (wide,) = seconds(1, 4 * IN_CACHE, "--codec", "int8")
    (narrow,) = seconds(1, 2 * IN_CACHE, "--codec", "int8", "--dtype", "bfloat16")
    one, two = seconds(1, BYTES, "--codec", "adaptive:bits=8", "--threads", "1,2")
    return {
        "moved_byte": (moved_byte, "`exact`, 32 MiB, over `shm`"),
        "socket_byte": ((tcp / BYTES - moved_byte) / 2, "The same over `tcp`"),
        "frame": (tiny_shm / 4, "`exact`, 8 bytes, over `shm`"),
        "socket_frame": (tiny_tcp / 4, "The same over `tcp`"),
        "converted_value": ((narrow - wide) / IN_CACHE / 2, "`int8` on bfloat16, less on float32"),
        "pool_slowdown": (2 * two / one, "`adaptive:bits=8` on two threads and on one"),
    }


def main() -> None:
    """Run the calls and print the table."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    lines = []
    for name, (price, source) in measure().items():
        scale, unit = (1, "times") if name == "pool_slowdown" else (1e9, "ns")
        both = price, getattr(lib.lp_prices, name)
        lines.append([f"`{name}`", source, *(f"{each * scale:.3g} {unit}" for each in both)])
    table = scenario.markdown(["Price", "From", "Measured", "In the model"], lines, labels=2)
    print(table, scenario.measured_on([]), sep="\n\n")


if __name__ == "__main__":
    main()
