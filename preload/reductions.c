/* MPI's reductions, and the choice of those that lpcoll takes.
 *
 * All ranks of a call must choose alike. So the choice rests only on what MPI requires to be the
 * same on all of them, and on arguments that MPI will refuse. */
#include "job.h"
#include "requests.h"

struct call {
    const char *name;
    enum lp_collective collective;
    const void *sendbuf;
    void *recvbuf;
    int64_t count;
    MPI_Datatype type;
    MPI_Comm comm;
    int root;
    MPI_Request **request; /* NULL if the call blocks */
};

/* Sets the array's type and count, and its size in bytes. False if lpcoll does not take it. */
static bool describe_values(const struct call *call, struct lp_sum *sum)
{
    int parts = lp_mpi_float_parts(call->type);
    if (parts == 0 || (uint64_t)call->count * parts < (uint64_t)lp_job.settings.min_values)
        return false;
    int bytes = 0; /* Fortran's REAL may have 8, and DOUBLE PRECISION 16 */
    lp_mpi.Type_size(call->type, &bytes);
    if (bytes == parts * (int)sizeof(float))
        sum->array.dtype = parts == 2 ? LPCOLL_COMPLEX64 : LPCOLL_FLOAT32;
    else if (bytes == parts * (int)sizeof(double))
        sum->array.dtype = parts == 2 ? LPCOLL_COMPLEX128 : LPCOLL_FLOAT64;
    else
        return false;
    sum->array.count = (uint64_t)call->count;
    sum->input_bytes = sum->output_bytes = (size_t)call->count * (size_t)bytes;
    return true;
}

/* Sets the array's buffers. False if lpcoll does not take the call. */
static bool describe_buffers(const struct call *call, struct lp_sum *sum)
{
    int is_inter = 0;
    int rank = 0;
    int size = 0;
    if (call->comm == lp_mpi.comm_null || lp_mpi.Comm_size(call->comm, &size) != MPI_SUCCESS ||
        size == 1 || call->root < 0 || call->root >= size)
        return false;
    lp_mpi.Comm_test_inter(call->comm, &is_inter);
    lp_mpi.Comm_rank(call->comm, &rank);

    const void *in_place = MPI_IN_PLACE; /* NOLINT(performance-no-int-to-ptr) */
    bool receives = call->collective != LP_REDUCE || rank == call->root;
    lpcoll_array *array = &sum->array;
    array->output = receives ? call->recvbuf : NULL;
    array->input = call->sendbuf == in_place ? array->output : call->sendbuf;
    if (call->collective == LP_REDUCE_SCATTER)
        sum->input_bytes *= (size_t)size;
    return !is_inter && array->input && (!receives || (array->output && array->output != in_place));
}

/* False if the call is MPI's. Otherwise `result` is what it returns. */
static bool take(const struct call *call, int *result)
{
    struct lp_sum sum = {call->name, call->collective, call->root, .array = {0}};
    bool blocks = !call->request;
    if (!describe_values(call, &sum) || !describe_buffers(call, &sum) ||
        (!blocks && !*call->request))
        return false;
    struct lp_communicator *communicator = lp_communicator_for_sum(call->comm, blocks);
    if (!communicator)
        return false;

    lp_sum_stage(&sum);
    *result = MPI_SUCCESS;
    if (!blocks) {
        **call->request = lp_request_start(&sum, communicator);
        return true;
    }
    lp_worker_submit(communicator->worker, &sum);
    while (!sum.is_finished)
        lp_sum_pause(&sum);
    lp_sum_unstage(&sum);
    if (sum.error[0])
        *result = lp_sum_raise(&sum, call->comm);
    return true;
}

/* A small call costs a comparison and a jump. Inlining would add a stack frame.
 *
 * A PMPI_ call is taken only from Fortran's bindings. Whoever else makes one wants MPI's own. */
#define REDUCTION(name, parameters, arguments, collective, root, request)                          \
    __attribute__((noinline)) static int large_##name parameters                                   \
    {                                                                                              \
        struct call call = {"MPI_" #name, collective, sendbuf, recvbuf, count,                     \
                            type,         comm,       root,    request};                           \
        int result = MPI_SUCCESS;                                                                  \
        bool is_taken = lp_job_is_active() && op == lp_mpi.op_sum && take(&call, &result);         \
        return is_taken ? result : lp_mpi.name arguments;                                          \
    }                                                                                              \
    int MPI_##name parameters                                                                      \
    {                                                                                              \
        if (__builtin_expect(count >= lp_job.min_count, 0))                                        \
            return large_##name arguments;                                                         \
        return lp_mpi.name arguments;                                                              \
    }                                                                                              \
    int PMPI_##name parameters                                                                     \
    {                                                                                              \
        if (__builtin_expect(count >= lp_job.min_count, 0) &&                                      \
            lp_mpi_is_fortran_binding(__builtin_return_address(0)))                                \
            return large_##name arguments;                                                         \
        return lp_mpi.name arguments;                                                              \
    }
LP_REDUCTIONS(REDUCTION)
