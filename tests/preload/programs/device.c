/* A sum of memory that only MPI can reach, as on a GPU. With -DSTAND_IN, this is instead the part
 * of an MPI that reaches it: such memory is mapped twice, first with no access. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { COUNT = 1 << 16, BYTES = COUNT * sizeof(float) };

#ifdef STAND_IN

char *device;

static void *reach(const void *buffer)
{
    return buffer == device ? device + BYTES : (void *)buffer;
}

int PMPI_Sendrecv(const void *from, int count, MPI_Datatype type, int target, int tag, void *to,
                  int room, MPI_Datatype to_type, int source, int to_tag, MPI_Comm comm,
                  MPI_Status *status)
{
    __typeof__(PMPI_Sendrecv) *own = dlsym(RTLD_NEXT, "PMPI_Sendrecv");
    return own(reach(from), count, type, target, tag, reach(to), room, to_type, source, to_tag,
               comm, status);
}

#else

extern char *device;

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int file = memfd_create("device", 0);
    if (ftruncate(file, BYTES) != 0)
        MPI_Abort(MPI_COMM_WORLD, 2);
    device = mmap(NULL, 2 * BYTES, PROT_NONE, MAP_SHARED, file, 0);
    float *x = mmap(device + BYTES, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    for (int i = 0; i < COUNT; i++)
        x[i] = (float)(rank + 1);

    void *buffer = rank == 0 ? (void *)device : x;
    MPI_Request request;
    MPI_Allreduce(MPI_IN_PLACE, buffer, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Iallreduce(MPI_IN_PLACE, buffer, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    printf("%g %g\n", x[0], x[COUNT - 1]);
    return MPI_Finalize();
}

#endif
