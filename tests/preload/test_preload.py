"""Programs that know nothing of lpcoll, with and without liblpcoll-mpi.so."""

import re
import sys
from pathlib import Path

import pytest
from harness import ROOT

PROGRAMS = Path(__file__).parent / "programs"
MPI4PY = sys.executable, "-m", "mpi4py"  # which ends the job if one rank raises


def under(*names):
    return pytest.mark.parametrize("mpi", names, indirect=True)


both = under("Open MPI", "MPICH 5")


def errors(done):
    return {name: float(error) for name, error in re.findall(r"^(.+): (.+)$", done.stdout, re.M)}


def said(done):
    return re.findall(r"^lpcoll: (.*)$", done.stderr, re.M)


def compare(mpi, ranks, *command, cases):
    """Each case's name says whether it is taken, which its error shows."""
    stock = errors(mpi.run("mpirun", "-n", ranks, *command))
    assert len(stock) >= cases
    assert set(stock.values()) == {0}
    done = mpi.preloaded(ranks, *command)
    verdicts = {
        name: "passed" if error == 0 else "taken" if error < 0.02 else error
        for name, error in errors(done).items()
    }
    assert verdicts == {name: name.split()[0] for name in stock}
    return done


def check_what_it_says(done):
    taken = [name for name in errors(done) if name.startswith("taken")]
    start, end = said(done)
    assert start == "MPI sums of 4096 or more floating-point values use codec int8"
    pattern = r"took (\d+) MPI sums \((\d+) in double.* sent (\S+) MiB in place of (\S+) .* (\S+)"
    sums, doubles, sent, exact, error = map(float, re.fullmatch(pattern, end).groups())
    assert (sums, doubles) == (len(taken), sum("double" in name for name in taken))
    assert 32 / 8.25 < exact / sent < 64 / 8.25
    assert 0.001 < error < 0.02


@both
def test_c(mpi):
    check_what_it_says(compare(mpi, 3, mpi.c_program, cases=16))


@under("Open MPI", "Debian MPICH")
@pytest.mark.parametrize("binding", ["MPIF_H", "MPI_MODULE", "MPI_F08"])
def test_fortran(mpi, binding):
    flags = f"-D{binding}", "-fallow-argument-mismatch", "-ffpe-trap=invalid,zero,overflow"
    check_what_it_says(compare(mpi, 2, mpi.compile("sums.F90", *flags), cases=10))


@both
def test_mpi4py(mpi):
    compare(mpi, 3, *MPI4PY, PROGRAMS / "sums.py", cases=46)


@both
def test_errors_limits_and_a_program_with_its_own_lpcoll(mpi):
    program = PROGRAMS / "preloaded.py"
    done = mpi.preloaded(2, *MPI4PY, program)
    assert done.stdout.split() == re.findall(r"^def (check_\w+)", program.read_text(), re.M)
    assert done.stderr.count("sums on 64 communicators; those on further ones are left") == 1
    function = "MPI_Allreduce" if mpi.name == "Open MPI" else "MPI_Allreduce_c"
    assert re.search(f"{function} failed on rank 1 .*10001", done.stderr)


@under("MPICH 5")
@pytest.mark.parametrize(
    ("array", "codec", "is_compressed", "warns"),
    [
        ("np.float32([np.nan, *x])", "int8", True, True),
        ("np.float32([np.nan, *x])", "exact", False, False),
        ("np.float64([np.nan, *x])", "int8", False, False),
        ("np.float64([np.nan, *x])", "lossless", True, False),
        ("x * 1e50", "adaptive:tol=1e-3", True, False),
        ("x * 1e50", "adaptive:atol=1e47", True, False),
    ],
)
def test_what_it_says_of_values_that_no_float_holds(mpi, array, codec, is_compressed, warns):
    program = "import numpy as np; from mpi4py import MPI; x = np.arange(1e5); "
    program += f"MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, {array})"
    _, end, *warnings = said(mpi.preloaded(2, *MPI4PY, "-c", program, codec=codec))
    sent, exact = map(float, re.findall(r"(\S+) MiB", end))
    assert (sent < exact) == is_compressed
    assert ["an Inf or a NaN" in line for line in warnings] == [True] * warns


@under("MPICH 5")
@pytest.mark.parametrize(("start", "taken"), [("alone", []), ("init", ["1"])])
def test_sessions(mpi, start, taken):
    done = mpi.preloaded(2, *MPI4PY, PROGRAMS / "sessions.py", start)
    assert (done.stdout, re.findall(r"took (\w+) MPI", done.stderr)) == ("4\n", taken)


@both
def test_memory_that_only_mpi_can_reach(mpi):
    stand_in = mpi.compile("device.c", "-DSTAND_IN", "-shared", "-fPIC", name="libdevice.so")
    done = mpi.preloaded(2, mpi.compile("device.c", stand_in), codec="exact")
    assert done.stdout == "6 6\n" * 2
    assert said(done)[1].startswith("took 2 MPI sums")


@both
def test_on_two_hosts(mpi):
    variables = f"LD_PRELOAD={mpi.library}", "LPCOLL_CODEC=int8"
    check_what_it_says(mpi.run("env", *variables, ROOT / "tools/netlab", 2, "none", mpi.c_program))


@both
@pytest.mark.parametrize("codec", [None, " "])
def test_without_a_codec_it_does_nothing(mpi, codec):
    done = mpi.preloaded(2, mpi.c_program, codec=codec)
    assert (set(errors(done).values()), said(done)) == ({0}, [])


@under("Open MPI")
@pytest.mark.parametrize(("ranks", "least"), [(2, " 20001 "), (1, "")])
def test_it_says_if_it_took_nothing(mpi, ranks, least):
    done = mpi.preloaded(ranks, mpi.c_program, env={"LPCOLL_MPI_MIN_VALUES": least})
    assert set(errors(done).values()) == {0}
    assert re.match(f"took no MPI call; .* sums of {int(least or 4096)} ", said(done)[1])


def with_last_rank(mpi, *setting):
    return mpi.c_program, ":", "-n", 1, "env", *setting, mpi.c_program


@under("MPICH 5")
def test_ranks_may_spell_the_codec_differently(mpi):
    check_what_it_says(mpi.preloaded(1, *with_last_rank(mpi, "LPCOLL_CODEC= Int8 ")))


@both
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("LPCOLL_CODEC=int99", "LPCOLL_CODEC: .*int99"),
        ("LPCOLL_CODEC=int4", "LPCOLL_CODEC is int8 on rank 0, but int4 on rank 1"),
        ("LPCOLL_MPI_MIN_VALUES=5000k", 'LPCOLL_MPI_MIN_VALUES is "5000k"'),
        ("LPCOLL_MPI_MIN_VALUES=4095", 'LPCOLL_MPI_MIN_VALUES is "4095"'),
        ("LPCOLL_MPI_MIN_VALUES=5000", "LPCOLL_MPI_MIN_VALUES is 4096 on rank 0, but 5000"),
        ("LPCOLL_THREADS=some", 'LPCOLL_THREADS is "some"'),
    ],
)
def test_a_bad_variable_stops_the_job_at_its_start(mpi, setting, message):
    done = mpi.preloaded(1, *with_last_rank(mpi, setting), status=1)
    (line,) = said(done)
    assert re.match(message, line)
    assert "taken" not in done.stdout


@under("Open MPI")
def test_a_rank_without_the_library_stops_the_job(mpi):
    done = mpi.preloaded(1, *with_last_rank(mpi, "-u", "LD_PRELOAD"), status=1, timeout=300)
    assert "mpirun -x LD_PRELOAD -x LPCOLL_CODEC" in said(done)[0]


@under("Open MPI")
def test_so_does_one_whose_first_call_makes_a_communicator(mpi):
    program = sys.executable, "-c", "from mpi4py import MPI; MPI.COMM_WORLD.Dup()"
    done = mpi.preloaded(1, *program, ":", "-n", 1, "env", "LPCOLL_CODEC=", *program, status=1)
    assert "mpirun -x LD_PRELOAD -x LPCOLL_CODEC" in said(done)[0]


@both
@pytest.mark.parametrize("language", ["C", "Python"])
def test_a_library_for_the_other_mpi_is_refused(mpi, mpis, language):
    other = mpis["MPICH 5" if mpi.name == "Open MPI" else "Open MPI"]
    command = [mpi.c_program] if language == "C" else [sys.executable, "-c", "import mpi4py.MPI"]
    done = mpi.preloaded(1, *command, env={"LD_PRELOAD": other.library}, status=1)
    built_for, used = (each.name.removesuffix(" 5") for each in (other, mpi))
    assert f"was built for {built_for}, but this program uses {used} (" in said(done)[0]


@both
def test_it_brings_no_mpi_and_no_lpcoll_symbol_into_a_process(mpi):
    assert "libmpi" not in mpi.run("ldd", mpi.library).stdout
    listing = mpi.run("nm", "-D", "--defined-only", mpi.library).stdout
    assert {name.split("_")[0] for name in re.findall(r" \w (\w+)", listing)} == {"MPI", "PMPI"}
