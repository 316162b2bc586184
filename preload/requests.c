#include "requests.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "job.h"

struct request {
    MPI_Request handle; /* first, as the key */
    struct lp_communicator *communicator;
    struct lp_sum sum;
};

atomic_int lp_open_requests;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *tree; /* of the requests that MPI has not been told are complete */

static int compare(const void *a, const void *b)
{
    uintptr_t first = (uintptr_t) * (const MPI_Request *)a;
    uintptr_t second = (uintptr_t) * (const MPI_Request *)b;
    return (first > second) - (first < second);
}

static struct request *find(MPI_Request handle)
{
    pthread_mutex_lock(&lock);
    struct request **node = tfind(&handle, &tree, compare);
    struct request *request = node ? *node : NULL;
    pthread_mutex_unlock(&lock);
    return request;
}

/* ---- MPI's callbacks ---- */

static int on_query(void *state, MPI_Status *status)
{
    (void)state;
    status->MPI_SOURCE = MPI_ANY_SOURCE;
    status->MPI_TAG = MPI_ANY_TAG;
    status->MPI_ERROR = MPI_SUCCESS;
    lp_mpi.Status_set_cancelled(status, 0);
    return lp_mpi.Status_set_elements(status, lp_mpi.type_byte, 0);
}

static int on_free(void *state)
{
    (void)state;
    return MPI_SUCCESS;
}

/* A collective cannot be cancelled, and its status says that it was not. */
static int on_cancel(void *state, int is_complete)
{
    (void)state, (void)is_complete;
    return MPI_SUCCESS;
}

/* ---- A request's life ---- */

MPI_Request lp_request_start(const struct lp_sum *sum, struct lp_communicator *communicator)
{
    struct request *request = lp_job_allocate(sizeof *request);
    memcpy(&request->sum, sum, sizeof *sum);
    request->communicator = communicator;
    communicator->references++;
    if (lp_mpi.Grequest_start(on_query, on_free, on_cancel, NULL, &request->handle) != MPI_SUCCESS)
        lp_job_abort("MPI cannot make a request");

    pthread_mutex_lock(&lock);
    bool is_kept = tsearch(request, &tree, compare) != NULL;
    pthread_mutex_unlock(&lock);
    if (!is_kept)
        lp_job_abort("out of memory");
    lp_open_requests++;
    lp_worker_submit(communicator->worker, &request->sum);
    return request->handle;
}

/* From here on the request is MPI's alone. */
static void complete(struct request *request)
{
    pthread_mutex_lock(&lock);
    tdelete(request, &tree, compare);
    pthread_mutex_unlock(&lock);
    lp_sum_unstage(&request->sum);
    lp_mpi.Grequest_complete(request->handle);
    lp_open_requests--;
}

static void destroy(struct request *request)
{
    lp_communicator_release(request->communicator);
    free(request);
}

struct lp_poll lp_requests_poll(int count, const MPI_Request requests[])
{
    struct lp_poll poll = {.failed = -1};
    for (int i = 0; requests && i < count; i++) {
        struct request *request = find(requests[i]);
        if (!request)
            continue;
        if (!request->sum.is_finished) {
            poll.running = poll.running ? poll.running : &request->sum;
        } else if (request->sum.error[0]) {
            poll.failed = poll.failed >= 0 ? poll.failed : i;
        } else {
            complete(request);
            destroy(request);
        }
    }
    return poll;
}

int lp_request_raise(MPI_Request request)
{
    const struct request *failed = find(request);
    return lp_sum_raise(&failed->sum, failed->communicator->handle);
}

int lp_request_fail(MPI_Request *request, MPI_Status *status)
{
    struct request *failed = find(*request);
    complete(failed);
    lp_mpi.Wait(request, status);
    int error = lp_sum_raise(&failed->sum, failed->communicator->handle);
    destroy(failed);
    return error;
}
