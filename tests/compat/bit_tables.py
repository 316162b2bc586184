"""Tables of digests, with a row for each case. Run as a program, it records them.

    PYTHONPATH=tests/support RELEASE/bin/python tests/compat/bit_tables.py

RELEASE is an environment with the release, pytest and ml_dtypes. To change bits on purpose, run it
with today's build and `--only PREFIX`, which rewrites just the rows whose keys start so.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

import auto_limits
import bit_cases
from harness import run_ranks

import lpcoll

FOLDER = Path(__file__).parent / "release/bits"

# Each rank's host.
JOBS = {
    "2 ranks": [0, 0],
    "3 ranks": [0, 0, 0],
    "3 ranks on 2 hosts": [0, 0, 1],
    "5 ranks": [0, 0, 0, 0, 0],
    "5 ranks on 3 hosts": [0, 1, 0, 2, 1],
}
SIMULATED_JOBS = {
    "1 rank": [0],
    "8 ranks on 4 hosts": [rank // 2 for rank in range(8)],
    "13 ranks on 13 hosts": list(range(13)),
    "75 ranks on 70 hosts": [rank % 70 for rank in range(75)],
}


def on_real_ranks(job, **options):
    hosts = JOBS[job]
    by_rank = run_ranks(bit_cases.on_rank, len(hosts), options, hosts=hosts if any(hosts) else None)
    for results in zip(*by_rank, strict=True):
        keys, digests = zip(*results, strict=True)
        yield keys[0], bit_cases.digest(*digests)


# Each table's columns, and the function that yields a column's keys and values.
TABLES = {
    "collectives": (list(JOBS), on_real_ranks),
    "simulator": (list(SIMULATED_JOBS), lambda job: bit_cases.simulated_only(SIMULATED_JOBS[job])),
    "codecs": (["quantize", "encode"], lambda f: bit_cases.without_a_network(getattr(lpcoll, f))),
    "auto": (
        ["1", "1000", "10000", "100000", "400000"],
        lambda n: bit_cases.choices_of_auto(int(n)),
    ),
    "auto_limits": (auto_limits.LINKS, auto_limits.limits),
}


def read(table):
    """Return the rows by key, each a dict by column."""
    with (FOLDER / f"{table}.tsv").open(newline="") as file:
        return {row["case"]: row for row in csv.DictReader(file, dialect="excel-tab")}


def record(table, prefix):
    columns, measure = TABLES[table]
    rows = read(table) if prefix else {}
    for column in columns:
        results = list(measure(column))
        repeated = [key for key, n in Counter(key for key, _ in results).items() if n > 1]
        assert not repeated, f"cases share a key: {repeated}"
        for key, value in results:
            if key.startswith(prefix):
                rows.setdefault(key, {"case": key})[column] = value
    with (FOLDER / f"{table}.tsv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*columns, "case"], "-", delimiter="\t", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Record the digests of this Python's lpcoll.")
    parser.add_argument("--only", default="", metavar="PREFIX", help="keep the other rows")
    only = parser.parse_args().only
    for name in TABLES:
        record(name, only)
