#include "cuda/wait.h"

#include "base/clock.h"

static const double drain_seconds = 10;

struct awaited {
    lp_cu_event event; /* or else the stream */
    lp_cu_stream stream;
    const char *name;
};

static lpcoll_result check_query(lp_cu_status status)
{
    return status == LP_CUDA_ERROR_NOT_READY ? LPCOLL_PENDING
                                             : lp_cu_check(status, "finish the work on the GPU");
}

lpcoll_result lp_cuda_test_event(lp_cu_event event)
{
    return check_query(lp_cu.event_query(event));
}

static lpcoll_result query(void *context, struct lp_attempt *attempt)
{
    const struct awaited *awaited = context;
    attempt->local_work = awaited->name;
    attempt->poll_seconds = LP_LOCAL_POLL_SECONDS;
    return awaited->event ? lp_cuda_test_event(awaited->event)
                          : check_query(lp_cu.stream_query(awaited->stream));
}

static const struct lp_wait_ops querying = {.attempt = query};

lpcoll_result lp_cuda_await_event(lp_cu_event event, struct lp_waiter *waiter, const char *awaited)
{
    return lp_wait(waiter, &querying, &(struct awaited){event, NULL, awaited}, NULL);
}

lpcoll_result lp_cuda_await_stream(lp_cu_stream stream, struct lp_waiter *waiter,
                                   const char *awaited)
{
    return lp_wait(waiter, &querying, &(struct awaited){NULL, stream, awaited}, NULL);
}

struct drain {
    lp_cu_stream stream;
    double deadline;
};

static lpcoll_result query_quietly(void *context, struct lp_attempt *attempt)
{
    const struct drain *drain = context;
    attempt->untimed = true;
    attempt->poll_seconds = LP_LOCAL_POLL_SECONDS;
    if (lp_cu.stream_query(drain->stream) != LP_CUDA_ERROR_NOT_READY)
        return LPCOLL_SUCCESS;
    return lp_running_time() < drain->deadline ? LPCOLL_PENDING : LPCOLL_ERROR_TIMEOUT;
}

bool lp_cuda_drain_stream(lp_cu_stream stream)
{
    static const struct lp_wait_ops ops = {.attempt = query_quietly};
    struct drain drain = {stream, lp_running_time() + drain_seconds};
    return lp_wait(&(struct lp_waiter){.rank = LP_NO_RANK}, &ops, &drain, NULL) == LPCOLL_SUCCESS;
}
