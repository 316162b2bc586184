"""A program with a session: alone, or beside MPI_Init if that is the argument."""

import sys

import mpi4py
import numpy as np

mpi4py.rc.initialize = "init" in sys.argv
from mpi4py import MPI  # noqa: E402

session = MPI.Session.Init()
group = session.Create_group("mpi://WORLD")
comm = MPI.Intracomm.Create_from_group(group)
comm.Iallreduce(MPI.IN_PLACE, x := np.ones(10_000)).Wait()
comm.Allreduce(MPI.IN_PLACE, x)
if comm.rank == 0:
    print(round(x[0]))
comm.Free()
group.Free()
session.Finalize()
