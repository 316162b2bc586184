/* A plain MPI program. For each case, rank 0 prints the largest error of any rank's result. */
#include <math.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COUNT = 10000, MOST_RANKS = 4, ROOM = 2 * COUNT * MOST_RANKS + 1 };

static int rank, size;
static double input[ROOM], output[ROOM];

/* Whole numbers, whose sums are exact in any order. */
static double value(int of_rank, int i)
{
    return (i * 7919 + of_rank * 104729) % 2001 - 1000;
}

static void fill(void *buffer, int count, bool doubles)
{
    for (int i = 0; i < count; i++) {
        double wide = value(rank, i);
        float narrow = (float)wide;
        size_t bytes = doubles ? sizeof wide : sizeof narrow;
        memcpy((char *)buffer + i * bytes, doubles ? (void *)&wide : &narrow, bytes);
    }
}

static void report(const char *name, const void *buffer, int first, int count, bool doubles)
{
    double error = 0;
    for (int i = 0; i < count; i++) {
        double wide = 0;
        float narrow = 0;
        size_t bytes = doubles ? sizeof wide : sizeof narrow;
        memcpy(doubles ? (void *)&wide : &narrow, (const char *)buffer + i * bytes, bytes);
        double difference = wide + narrow;
        for (int other = 0; other < size; other++)
            difference -= value(other, first + i);
        error = isnan(difference) ? INFINITY : fmax(error, fabs(difference));
    }
    MPI_Allreduce(MPI_IN_PLACE, &error, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%s: %g\n", name, error / (1000 * size));
    memset(output, 0, sizeof output);
}

static void allreduce(const char *name, int count, MPI_Datatype type, int parts, bool doubles)
{
    fill(input, count * parts, doubles);
    MPI_Allreduce(input, output, count, type, MPI_SUM, MPI_COMM_WORLD);
    report(name, output, 0, count * parts, doubles);
}

static void types_and_sizes(void)
{
    allreduce("taken float", COUNT, MPI_FLOAT, 1, false);
    allreduce("taken double", COUNT, MPI_DOUBLE, 1, true);
    allreduce("taken double complex", COUNT, MPI_C_DOUBLE_COMPLEX, 2, true);
    allreduce("taken 4096 floats", 4096, MPI_FLOAT, 1, false);
    allreduce("passed 4095 floats", 4095, MPI_FLOAT, 1, false);
    allreduce("taken 2048 complex", 2048, MPI_C_FLOAT_COMPLEX, 2, false);
    allreduce("passed 2047 complex", 2047, MPI_C_FLOAT_COMPLEX, 2, false);
}

static void add(void *from, void *to, int *count, MPI_Datatype *type)
{
    (void)type;
    for (int i = 0; i < *count; i++)
        ((float *)to)[i] += ((float *)from)[i];
}

static void other_ways_to_sum(void)
{
    fill(input, COUNT, false);
    PMPI_Allreduce(input, output, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    report("passed PMPI", output, 0, COUNT, false);

    MPI_Op own;
    MPI_Op_create(add, 1, &own);
    MPI_Allreduce(input, output, COUNT, MPI_FLOAT, own, MPI_COMM_WORLD);
    report("passed own op", output, 0, COUNT, false);
    MPI_Op_free(&own);

    MPI_Allreduce(MPI_IN_PLACE, input, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    report("taken in place", input, 0, COUNT, false);

    /* Fortran's common blocks do this to doubles. */
    char *shifted = (char *)input + (rank == 1 ? 4 : 0);
    fill(shifted, COUNT, true);
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, shifted, COUNT, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    report("taken double, unaligned on one rank", shifted, 0, COUNT, true);
}

static void reductions(void)
{
    int root = size - 1;
    int results = rank == root ? COUNT : 0;
    MPI_Request request;
    fill(input, COUNT, false);
    MPI_Reduce(input, results ? output : NULL, COUNT, MPI_FLOAT, MPI_SUM, root, MPI_COMM_WORLD);
    report("taken reduce", output, 0, results, false);
    MPI_Ireduce(results ? MPI_IN_PLACE : input, results ? input : NULL, COUNT, MPI_FLOAT, MPI_SUM,
                root, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    report("taken ireduce in place", input, 0, results, false);

    fill(input, size * COUNT, false);
    MPI_Reduce_scatter_block(input, output, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    report("taken reduce_scatter_block", output, rank * COUNT, COUNT, false);
    MPI_Ireduce_scatter_block(MPI_IN_PLACE, input, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD,
                              &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    report("taken ireduce_scatter_block in place", input, rank * COUNT, COUNT, false);
}

static int last_sum(MPI_Comm comm, int key, void *value, void *state)
{
    (void)comm, (void)key, (void)value, (void)state;
    allreduce("taken within MPI_Finalize", COUNT, MPI_FLOAT, 1, false);
    return MPI_SUCCESS;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int level = 0;
    MPI_Query_thread(&level);
    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
    if (size > MOST_RANKS || level != MPI_THREAD_SINGLE || handler != MPI_ERRORS_ARE_FATAL)
        MPI_Abort(MPI_COMM_WORLD, 2);

    types_and_sizes();
    other_ways_to_sum();
    reductions();
    int key = 0;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, last_sum, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    return MPI_Finalize();
}
