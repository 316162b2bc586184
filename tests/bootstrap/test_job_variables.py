"""The default communicator of a job that only RANK, WORLD_SIZE and MASTER_ADDR describe."""

import os
import sys
from unittest import mock

import pytest
from at_address import blame, free_address, host_and_port
from harness import run_ranks

import lpcoll

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}


def job(size=2):
    _, port = host_and_port(free_address("0.0.0.0"))  # rank 0 listens on all interfaces
    return {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def sum_by_variables(store, rank, size, settings):
    """Return a sum for each setting, and the frameworks that were imported for them."""
    os.environ.update(RANK=f" {rank} ", SLURM_PROCID=str(rank))
    totals = []
    for variables in settings:
        with mock.patch.dict(os.environ, variables), lpcoll.Communicator() as comm:
            totals.append(comm.allreduce(10**comm.rank * (rank + 1)))
    with mock.patch.dict(os.environ, settings[0]):
        totals.append(lpcoll.allreduce(10**rank * (rank + 1)))
    return totals, [name for name in ("torch", "mpi4py") if name in sys.modules]


def test_the_variables_suffice_and_nothing_is_imported():
    settings = [
        job(),
        {name: f" {value}\n" for name, value in job().items()},
        {**job(), **SRUN},  # with no MPI plug-in
        {**job(), **SRUN, "SLURM_STEP_NUM_TASKS": "1"},
    ]
    assert run_ranks(sum_by_variables, 2, settings) == [([21] * 5, [])] * 2


def test_the_usual_port_and_ipv6(lab):
    settings = [
        {"WORLD_SIZE": "2", "MASTER_ADDR": host, "MASTER_PORT": " "}
        for host in ("127.0.0.1", "LocalHost", "::1", "[::1]")
    ]
    found = run_ranks(sum_by_variables, 2, settings, hosts=[lab.host("one")] * 2)
    assert found == [([21] * 5, [])] * 2


def test_rank_0_may_know_its_host_by_another_address(lab):
    """As with torch's store, which such jobs were written for."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.77.0.1"}
    addresses = "localhost", "127.0.0.1", "127.0.1.1", "::1"
    settings = [[{**shared, "MASTER_ADDR": own} for own in addresses], [shared] * len(addresses)]
    found = run_ranks(sum_by_own_variables, 2, settings, hosts=lab.lan(2))
    assert found == [[21] * 5] * 2


def sum_by_own_variables(store, rank, size, settings):
    return sum_by_variables(store, rank, size, settings[rank])[0]


def wait_at_the_usual_port(store, rank, size):
    with pytest.raises(lpcoll.TimeoutError) as caught:
        lpcoll.Communicator(timeout=0.05)
    return caught.value


def test_an_error_shows_the_variables(lab):
    env = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    [error] = run_ranks(wait_at_the_usual_port, 1, env=env, hosts=[lab.host("one")])
    assert blame(error) == (lpcoll.TimeoutError, 0)
    assert "rendezvous at 127.0.0.1:29500" in str(error)
    assert "[RANK=1, WORLD_SIZE=2, MASTER_ADDR=127.0.0.1, MASTER_PORT=(unset)]" in str(error)


BAD_VALUES = {
    "WORLD_SIZE": ["two", "0", "-2", "2.0", "4097", "9" * 5000, "²"],
    "RANK": ["first", "-1", "2", "0,1"],
    "MASTER_PORT": ["http", "0", "65536", "tcp://10.0.0.1:29500"],
    "MASTER_ADDR": ["node1:29500", "tcp://node1", "node[1-4]", "node1 node2", "10.0.0.300"],
}
ONLY_FOR_ONE_RANK = [("RANK", "-1"), ("MASTER_PORT", "0")]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("variable", BAD_VALUES)
def test_a_bad_value_is_refused_by_name(variable, size):
    for value in BAD_VALUES[variable]:
        if size == 1 and (variable, value) in ONLY_FOR_ONE_RANK:
            continue
        with (
            mock.patch.dict(os.environ, {**job(size), "RANK": "0", variable: value}),
            pytest.raises(ValueError, match=f'^{variable} is "'),
        ):
            lpcoll.Communicator(timeout=0.05)


@pytest.mark.parametrize("variable", ["RANK", "MASTER_ADDR"])
def test_a_blank_variable_is_missing(variable):
    with (
        mock.patch.dict(os.environ, {**job(), "RANK": "0", variable: " "}),
        pytest.raises(lpcoll.Error, match=rf"WORLD_SIZE=2 .* it lacks {variable}\."),
    ):
        lpcoll.Communicator(timeout=0.05)


def size_under(store, rank, size, settings):
    sys.modules["mpi4py"] = None
    sizes = []
    for variables in settings:
        try:
            with mock.patch.dict(os.environ, variables):
                sizes.append(lpcoll.Communicator(timeout=0.05).size)
        except (ValueError, lpcoll.Error) as error:
            sizes.append("MPI" if "mpi4py cannot load" in str(error) else str(error))
    return sizes


def test_what_is_one_rank_and_what_is_left_to_mpi():
    named = {**job(), "RANK": "1", "SLURM_PROCID": "1"}
    cases = [
        ({**job(1), "RANK": "0"}, 1),
        *(({**job(1), "RANK": "0", variable: value}, 1) for variable, value in ONLY_FOR_ONE_RANK),
        ({**job(), "WORLD_SIZE": ""}, 1),
        ({**job(), "WORLD_SIZE": "", "RANK": "-1"}, 1),
        ({"RANK": "3"}, 1),
        ({"RANK": "-1", "WORLD_SIZE": "-1"}, 1),
        ({"WORLD_SIZE": "0", "OMPI_COMM_WORLD_SIZE": "2"}, "MPI"),
        ({**named, "WORLD_SIZE": ""}, 'RANK is "1"; give 0, since WORLD_SIZE is not set'),
        ({**named, "OMPI_COMM_WORLD_SIZE": "2"}, "MPI"),
        ({**named, **SRUN, "PMIX_RANK": "1"}, "MPI"),
        ({**named, **SRUN, "PMI_SIZE": "2"}, "MPI"),
        ({**named, **SRUN, "RANK": "0"}, "MPI"),
    ]
    settings, expected = zip(*cases, strict=True)
    assert run_ranks(size_under, 1, settings) == [list(expected)]
