/* An MPI program that knows nothing of lpcoll, to try liblpcoll-mpi.so on. It prints the median
 * seconds of a 32 MiB MPI_Allreduce. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 8 << 20, WARM_UPS = 2, CALLS = 15 };

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    static float input[COUNT];
    static float output[COUNT];
    srand48(rank);
    for (int i = 0; i < COUNT; i++)
        input[i] = (float)(drand48() - 0.5);

    double seconds[WARM_UPS + CALLS];
    for (int call = 0; call < WARM_UPS + CALLS; call++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        MPI_Allreduce(input, output, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        seconds[call] = MPI_Wtime() - start;
    }
    MPI_Allreduce(MPI_IN_PLACE, seconds, WARM_UPS + CALLS, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(seconds + WARM_UPS, CALLS, sizeof *seconds, ascending);
    if (rank == 0)
        printf("%g\n", seconds[WARM_UPS + CALLS / 2]);
    return MPI_Finalize();
}
