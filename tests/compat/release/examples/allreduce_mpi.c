/* Average a gradient over the ranks of an MPI job, with 8 bits per value on the wire.
 *
 *     mpicc allreduce_mpi.c $(pkg-config --cflags --libs lpcoll) -lm -o allreduce_mpi
 *     mpirun -n 4 ./allreduce_mpi
 */
#include <math.h>
#include <stdio.h>

#include <lpcoll.h>
#include <mpi.h>

enum { COUNT = 1 << 20 };

static float gradient[COUNT];
static float average[COUNT];

/* All that lpcoll needs from MPI: one exchange of addresses. */
static int allgather(void *context, const void *mine, void *all, size_t bytes)
{
    MPI_Comm comm = *(MPI_Comm *)context;
    return MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, comm);
}

static void check(lpcoll_result result)
{
    if (result != LPCOLL_SUCCESS) {
        fprintf(stderr, "lpcoll: %s\n", lpcoll_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* How far `average` is from what MPI makes of the gradients, which this overwrites. */
static double error_against_mpi(int size)
{
    MPI_Allreduce(MPI_IN_PLACE, gradient, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    double error = 0, norm = 0;
    for (int i = 0; i < COUNT; i++) {
        double exact = (double)gradient[i] / size;
        error += (average[i] - exact) * (average[i] - exact);
        norm += exact * exact;
    }
    return sqrt(error / norm);
}

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &size);

    lpcoll_options options = LPCOLL_OPTIONS_INIT;
    options.timeout = 60;
    lpcoll_comm *comm;
    check(lpcoll_comm_create(rank, size, allgather, &world, &options, &comm));

    for (int i = 0; i < COUNT; i++)
        gradient[i] = sinf((float)i * (float)(rank + 1));
    check(lpcoll_allreduce(comm, gradient, average, COUNT, LPCOLL_FLOAT32, LPCOLL_AVG, "int8", NULL,
                           NULL));

    lpcoll_stats stats = LPCOLL_STATS_INIT;
    check(lpcoll_comm_stats(comm, &stats));
    double error = error_against_mpi(size);
    if (rank == 0)
        printf("%d ranks, %s over %s: %.2f bits per value, relative error %.4f\n", size,
               stats.algorithm, stats.transport, stats.bits_per_value, error);

    lpcoll_comm_destroy(comm);
    MPI_Finalize();
    return 0;
}
