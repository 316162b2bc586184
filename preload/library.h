/* The MPI library that the program has loaded.
 *
 * This library is not linked to it. LD_PRELOAD also reaches mpirun and shells, which must not load
 * an MPI, and a second MPI in a rank would hide that it is the wrong one. */
#ifndef LP_PRELOAD_LIBRARY_H
#define LP_PRELOAD_LIBRARY_H

#include <mpi.h>
#include <stdbool.h>

#include "functions.h"

#define LP_LENGTH(array) (sizeof(array) / sizeof(array)[0])

/* Fortran's bindings call PMPI_ functions, so those lead here too. */
#define LP_PMPI_ALIAS(name)                                                                        \
    extern __typeof__(MPI_##name) PMPI_##name __attribute__((alias("MPI_" #name)))

#define LP_MEMBER(name, ...) __typeof__(PMPI_##name) *(name);

/* MPI's own functions. Those that this library replaces may be called at any time; the others,
 * and the handles, are set once one of those has been. */
extern struct lp_mpi {
    LP_REPLACED_FUNCTIONS(LP_MEMBER)
    LP_HELPER_FUNCTIONS(LP_MEMBER)
    MPI_Comm comm_world, comm_self, comm_null;
    MPI_Request request_null;
    MPI_Errhandler errors_return;
    MPI_Op op_sum, op_min, op_max;
    MPI_Datatype type_byte, type_int64, type_double;
} lp_mpi __attribute__((visibility("hidden")));

/* How many floating-point values make one element: 1, 2 if it is complex, or else 0. */
int lp_mpi_float_parts(MPI_Datatype type);

/* Whether this code address lies in an MPI's Fortran bindings. */
bool lp_mpi_is_fortran_binding(const void *address);

#endif
