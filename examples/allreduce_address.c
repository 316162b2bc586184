/* Sums an array over processes that anything may have started. It needs no MPI.
 *
 *     cc examples/allreduce_address.c $(pkg-config --cflags --libs lpcoll) -o allreduce_address
 *     ./allreduce_address node1:29400 0 2    # on node1
 *     ./allreduce_address node1:29400 1 2    # on node2
 */
#include <lpcoll.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 20 };

static void check(lpcoll_result result)
{
    if (result != LPCOLL_SUCCESS) {
        fprintf(stderr, "%s\n", lpcoll_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fprintf(stderr, "usage: %s HOST:PORT RANK SIZE\n", argv[0]);
        return EXIT_FAILURE;
    }
    int rank = atoi(argv[2]);
    int size = atoi(argv[3]);
    lpcoll_comm *comm;
    check(lpcoll_comm_create_from_address(argv[1], rank, size, NULL, &comm));

    static float x[COUNT];
    for (int i = 0; i < COUNT; i++)
        x[i] = (float)(rank + 1);
    check(lpcoll_allreduce(comm, x, x, COUNT, LPCOLL_FLOAT32, LPCOLL_SUM, "int8", NULL, NULL));
    printf("rank %d of %d has %.1f\n", rank, size, x[COUNT - 1]);

    lpcoll_comm_destroy(comm);
    return EXIT_SUCCESS;
}
