/* The communicator, and what the Python package needs of it beyond lpcoll.h. */
#ifndef LP_API_COMM_H
#define LP_API_COMM_H

#include "api/queue.h"
#include "engine/setup.h"
#include "exchange/exchanger.h"

/* What a communicator that a shrink or a grow made knows of the one before. */
struct lp_lineage {
    int *lost_ranks;
    int lost_count;
    uint64_t completed;
    int new_count; /* they are the last */
};

struct lpcoll_comm {
    char *strings; /* those of the options */
    struct lp_codec codec;
    struct lp_context context;
    struct lp_engine engine;
    struct lp_queue queue;
    struct lp_p2p p2p;
    struct lp_lineage lineage;
};

/* lpcoll_comm_create, with another set-up. */
lpcoll_result lp_comm_create(int rank, int size, lpcoll_allgather_fn allgather,
                             void *allgather_context, const lpcoll_options *options,
                             struct lp_setup setup, lpcoll_comm **comm);

/* The same, but *comm is set even if its set-up fails. Unless it is NULL, destroy it. */
lpcoll_result lp_comm_open(int rank, int size, lpcoll_allgather_fn allgather,
                           void *allgather_context, const lpcoll_options *options,
                           struct lp_setup setup, lpcoll_comm **comm);

/* The first half of lpcoll_comm_destroy, safe while other threads still use the handle. */
void lp_comm_close(lpcoll_comm *comm);

/* For the calls submitted from now on: see lp_context. */
void lp_comm_set_nonce(lpcoll_comm *comm, uint64_t nonce);

/* As lp_monitor_await_failure. It also returns once the communicator is closed. */
lpcoll_result lp_comm_await_failure(lpcoll_comm *comm, double seconds);

/* As lp_monitor_set_timeout and lp_monitor_limit_timeout. */
void lp_comm_set_timeout(lpcoll_comm *comm, double seconds);
void lp_comm_limit_timeout(lpcoll_comm *comm, double seconds);

/* As lp_exchanger_create, for a group that this communicator watches over. */
lpcoll_result lp_comm_exchanger(lpcoll_comm *comm, int rank, int size,
                                struct lp_exchanger **exchanger);

#endif
