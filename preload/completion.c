/* MPI's functions that test and wait. Each is MPI's own, but for the sums among its requests. */
#include "requests.h"

/* ---- Failures: a call reports the first, and leaves the other requests as they are ---- */

static int fail_in_all(int count, const MPI_Request requests[], int failed, int error,
                       MPI_Status statuses[])
{
    for (int i = 0; statuses != MPI_STATUSES_IGNORE && i < count; i++) {
        int other = requests[i] == lp_mpi.request_null ? MPI_SUCCESS : MPI_ERR_PENDING;
        statuses[i].MPI_ERROR = i == failed ? error : other;
    }
    return MPI_ERR_IN_STATUS;
}

static int fail_in_some(int failed, int error, int *done, int indices[], MPI_Status statuses[])
{
    *done = 1;
    indices[0] = failed;
    if (statuses != MPI_STATUSES_IGNORE)
        statuses[0].MPI_ERROR = error;
    return MPI_ERR_IN_STATUS;
}

static MPI_Status *status_at(MPI_Status statuses[], int index)
{
    return statuses == MPI_STATUSES_IGNORE ? MPI_STATUS_IGNORE : &statuses[index];
}

/* ---- Testing ---- */

static int with_sums_Test(MPI_Request *request, int *flag, MPI_Status *status)
{
    if (lp_requests_poll(1, request).failed < 0)
        return lp_mpi.Test(request, flag, status);
    *flag = 1;
    return lp_request_fail(request, status);
}

static int with_sums_Testall(int count, MPI_Request requests[], int *flag, MPI_Status statuses[])
{
    int failed = lp_requests_poll(count, requests).failed;
    if (failed < 0)
        return lp_mpi.Testall(count, requests, flag, statuses);
    int error = lp_request_fail(&requests[failed], status_at(statuses, failed));
    *flag = 1;
    for (int i = 0; i < count; i++)
        *flag &= requests[i] == lp_mpi.request_null;
    return fail_in_all(count, requests, failed, error, statuses);
}

static int with_sums_Testany(int count, MPI_Request requests[], int *index, int *flag,
                             MPI_Status *status)
{
    int failed = lp_requests_poll(count, requests).failed;
    if (failed < 0)
        return lp_mpi.Testany(count, requests, index, flag, status);
    *flag = 1;
    *index = failed;
    return lp_request_fail(&requests[failed], status);
}

static int with_sums_Testsome(int count, MPI_Request requests[], int *done, int indices[],
                              MPI_Status statuses[])
{
    int failed = lp_requests_poll(count, requests).failed;
    if (failed < 0)
        return lp_mpi.Testsome(count, requests, done, indices, statuses);
    int error = lp_request_fail(&requests[failed], status_at(statuses, 0));
    return fail_in_some(failed, error, done, indices, statuses);
}

/* ---- Waiting: MPI may block only where it needs no news of a sum to return ---- */

/* False if the request is a sum that has failed. */
static bool await_sum(const MPI_Request *request)
{
    struct lp_poll poll;
    while ((poll = lp_requests_poll(1, request)).running)
        lp_sum_pause(poll.running);
    return poll.failed < 0;
}

static int with_sums_Wait(MPI_Request *request, MPI_Status *status)
{
    if (await_sum(request))
        return lp_mpi.Wait(request, status);
    return lp_request_fail(request, status);
}

static int with_sums_Waitall(int count, MPI_Request requests[], MPI_Status statuses[])
{
    for (int i = 0; requests && i < count; i++) {
        struct lp_poll poll;
        while ((poll = lp_requests_poll(1, &requests[i])).running) {
            /* Some requests move only while they are tested, as do MPICH's for files. */
            int flag = 0;
            int result = lp_mpi.Testall(count, requests, &flag, statuses);
            if (result != MPI_SUCCESS)
                return result;
            lp_sum_pause(poll.running);
        }
        if (poll.failed >= 0) {
            int error = lp_request_fail(&requests[i], status_at(statuses, i));
            return fail_in_all(count, requests, i, error, statuses);
        }
    }
    return lp_mpi.Waitall(count, requests, statuses);
}

static int with_sums_Waitany(int count, MPI_Request requests[], int *index, MPI_Status *status)
{
    for (;;) {
        struct lp_poll poll = lp_requests_poll(count, requests);
        if (poll.failed >= 0) {
            *index = poll.failed;
            return lp_request_fail(&requests[poll.failed], status);
        }
        if (!poll.running)
            return lp_mpi.Waitany(count, requests, index, status);
        int flag = 0;
        int result = lp_mpi.Testany(count, requests, index, &flag, status);
        if (result != MPI_SUCCESS || flag)
            return result;
        lp_sum_pause(poll.running);
    }
}

static int with_sums_Waitsome(int count, MPI_Request requests[], int *done, int indices[],
                              MPI_Status statuses[])
{
    for (;;) {
        struct lp_poll poll = lp_requests_poll(count, requests);
        if (poll.failed >= 0) {
            int error = lp_request_fail(&requests[poll.failed], status_at(statuses, 0));
            return fail_in_some(poll.failed, error, done, indices, statuses);
        }
        if (!poll.running)
            return lp_mpi.Waitsome(count, requests, done, indices, statuses);
        int result = lp_mpi.Testsome(count, requests, done, indices, statuses);
        if (result != MPI_SUCCESS || *done != 0)
            return result;
        lp_sum_pause(poll.running);
    }
}

/* MPI forbids this for a collective. Waiting is the one way to leave no sum behind. */
static int with_sums_Request_free(MPI_Request *request)
{
    if (await_sum(request))
        return lp_mpi.Request_free(request);
    return lp_request_fail(request, MPI_STATUS_IGNORE);
}

/* ---- Asking, which frees no request ---- */

static int with_sums_Request_get_status(MPI_Request request, int *flag, MPI_Status *status)
{
    if (lp_requests_poll(1, &request).failed < 0)
        return lp_mpi.Request_get_status(request, flag, status);
    *flag = 1;
    return lp_request_raise(request);
}

#if LP_HAS_MPI_4_1
static int with_sums_Request_get_status_all(int count, const MPI_Request requests[], int *flag,
                                            MPI_Status statuses[])
{
    int failed = lp_requests_poll(count, requests).failed;
    if (failed < 0)
        return lp_mpi.Request_get_status_all(count, requests, flag, statuses);
    *flag = count == 1;
    return fail_in_all(count, requests, failed, lp_request_raise(requests[failed]), statuses);
}

static int with_sums_Request_get_status_any(int count, const MPI_Request requests[], int *index,
                                            int *flag, MPI_Status *status)
{
    int failed = lp_requests_poll(count, requests).failed;
    if (failed < 0)
        return lp_mpi.Request_get_status_any(count, requests, index, flag, status);
    *flag = 1;
    *index = failed;
    return lp_request_raise(requests[failed]);
}

static int with_sums_Request_get_status_some(int count, const MPI_Request requests[], int *done,
                                             int indices[], MPI_Status statuses[])
{
    int failed = lp_requests_poll(count, requests).failed;
    if (failed < 0)
        return lp_mpi.Request_get_status_some(count, requests, done, indices, statuses);
    return fail_in_some(failed, lp_request_raise(requests[failed]), done, indices, statuses);
}
#endif

/* While no sum is open, a call costs a comparison and a jump. Inlining would add a stack frame. */
#define COMPLETION(name, parameters, arguments)                                                    \
    __attribute__((noinline)) static int call_##name parameters                                    \
    {                                                                                              \
        return with_sums_##name arguments;                                                         \
    }                                                                                              \
    int MPI_##name parameters                                                                      \
    {                                                                                              \
        if (__builtin_expect(atomic_load_explicit(&lp_open_requests, memory_order_relaxed), 0))    \
            return call_##name arguments;                                                          \
        return lp_mpi.name arguments;                                                              \
    }                                                                                              \
    LP_PMPI_ALIAS(name);
LP_COMPLETIONS(COMPLETION)
