/* Under liblpcoll-mpi.so on two ranks, times calls that it passes on, in turns with MPI's own.
 * Each line has a name, the seconds of MPI's own, and the median ratio of the two. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { LARGE = 1 << 16, TURNS = 401 };

static const double turn_seconds = 1e-3;

struct functions {
    __typeof__(MPI_Allreduce) *allreduce;
    __typeof__(MPI_Iallreduce) *iallreduce;
    __typeof__(MPI_Reduce) *reduce;
    __typeof__(MPI_Wait) *wait;
    __typeof__(MPI_Waitall) *waitall;
    __typeof__(MPI_Test) *test;
    __typeof__(MPI_Comm_dup) *comm_dup;
};

static int rank;
static double input[LARGE], output[LARGE];

static struct functions find(void *library, const char *prefix)
{
    static const char *const names[] = {"Allreduce", "Iallreduce", "Reduce",  "Wait",
                                        "Waitall",   "Test",       "Comm_dup"};
    void *found[sizeof names / sizeof *names];
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        char name[32];
        snprintf(name, sizeof name, "%s%s", prefix, names[i]);
        found[i] = dlsym(library, name);
    }
    return (struct functions){found[0], found[1], found[2], found[3], found[4], found[5], found[6]};
}

static void one_double(const struct functions *mpi)
{
    mpi->allreduce(input, output, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static void most_floats(const struct functions *mpi)
{
    mpi->allreduce(input, output, 4095, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void integers(const struct functions *mpi)
{
    mpi->allreduce(input, output, 4096, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
}

static void maximum(const struct functions *mpi)
{
    mpi->allreduce(input, output, LARGE, MPI_FLOAT, MPI_MAX, MPI_COMM_WORLD);
}

static void reduce(const struct functions *mpi)
{
    mpi->reduce(input, output, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
}

static void nonblocking(const struct functions *mpi)
{
    MPI_Request request;
    mpi->iallreduce(input, output, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
    mpi->wait(&request, MPI_STATUS_IGNORE);
}

static void exchange(const struct functions *mpi)
{
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Irecv(output, 1, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(input, 1, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &requests[1]);
    mpi->waitall(2, requests, statuses);
}

static MPI_Request unmatched;

static void test(const struct functions *mpi)
{
    int done = 0;
    mpi->test(&unmatched, &done, MPI_STATUS_IGNORE);
}

static void duplicate(const struct functions *mpi)
{
    MPI_Comm comm;
    mpi->comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_free(&comm);
}

typedef void call_fn(const struct functions *mpi);

static double seconds_of(call_fn *call, const struct functions *mpi, int calls)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < calls; i++)
        call(mpi);
    double seconds = (MPI_Wtime() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double values[TURNS])
{
    qsort(values, TURNS, sizeof *values, ascending);
    return values[TURNS / 2];
}

static void compare(const char *name, call_fn *call, const struct functions both[2])
{
    seconds_of(call, &both[0], 100);
    int calls = 1 + (int)(turn_seconds / seconds_of(call, &both[0], 100));
    double own[TURNS];
    double ratios[TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        double seconds[2];
        seconds[turn % 2] = seconds_of(call, &both[turn % 2], calls);
        seconds[1 - turn % 2] = seconds_of(call, &both[1 - turn % 2], calls);
        own[turn] = seconds[0];
        ratios[turn] = seconds[1] / seconds[0];
    }
    if (rank == 0)
        printf("%s\t%g\t%g\n", name, median(own), median(ratios));
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    /* The preloaded library defines PMPI_ names too, so those are looked up in MPI's own file. */
    Dl_info file;
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Get_version"), &file);
    const struct functions both[2] = {find(dlopen(file.dli_fname, RTLD_LAZY), "PMPI_"),
                                      find(RTLD_DEFAULT, "MPI_")};
    if (both[0].allreduce == both[1].allreduce) {
        fputs("liblpcoll-mpi.so is not preloaded\n", stderr);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }

    compare("`MPI_Allreduce`, 1 double", one_double, both);
    compare("`MPI_Allreduce`, 4,095 floats", most_floats, both);
    compare("`MPI_Allreduce`, 4,096 integers", integers, both);
    compare("`MPI_Allreduce`, maximum of 65,536 floats", maximum, both);
    compare("`MPI_Reduce`, 1 double", reduce, both);
    compare("`MPI_Iallreduce` and `MPI_Wait`, 1 double", nonblocking, both);
    compare("`MPI_Waitall` of a send and a receive", exchange, both);
    compare("`MPI_Comm_dup` and `MPI_Comm_free`", duplicate, both);
    MPI_Irecv(NULL, 0, MPI_BYTE, 1 - rank, 1, MPI_COMM_WORLD, &unmatched);
    compare("`MPI_Test` of a pending receive", test, both);
    MPI_Cancel(&unmatched);
    MPI_Wait(&unmatched, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
