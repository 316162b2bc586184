"""Today's build gives the bits of the release, 59d8ee4. bit_tables.py records them."""

import bit_cases
import pytest
from bit_tables import JOBS, TABLES, on_real_ranks, read


def assert_as_recorded(results, table, column):
    """Return the keys that were compared."""
    rows, results = read(table), dict(results)
    changed = [key for key, value in results.items() if value != rows[key][column]]
    summary = f"{len(changed)} of {len(results)} cases differ from {table}.tsv, column {column!r}"
    if changed:
        pytest.fail("\n  ".join([summary, *changed[:60]]), pytrace=False)
    return set(results)


def recorded_keys(table, column):
    return {key for key, row in read(table).items() if row[column] != "-"}


@pytest.mark.parametrize(
    ("job", "threads", "transport"),
    [
        *((job, 1, "auto") for job in JOBS),
        ("2 ranks", 2, "tcp"),
        ("3 ranks on 2 hosts", 2, "auto"),
    ],
)
def test_real_ranks(job, threads, transport):
    results = on_real_ranks(job, threads=threads, transport=transport)
    assert assert_as_recorded(results, "collectives", job) == recorded_keys("collectives", job)


@pytest.mark.parametrize("job", ["2 ranks", "5 ranks on 3 hosts"])
def test_simulator_gives_the_bits_of_real_ranks(job):
    assert assert_as_recorded(bit_cases.simulated(JOBS[job]), "collectives", job)


@pytest.mark.parametrize(
    ("table", "column"),
    [(table, column) for table in TABLES if table != "collectives" for column in TABLES[table][0]],
)
def test_in_one_process(table, column):
    _, measure = TABLES[table]
    assert assert_as_recorded(measure(column), table, column) == recorded_keys(table, column)
