/* A thread that connects one communicator's ranks, and then runs its sums in order. It never calls
 * MPI, so the program keeps the level of thread support that it asked for. */
#ifndef LP_PRELOAD_WORKER_H
#define LP_PRELOAD_WORKER_H

#include "rendezvous.h"
#include "sum.h"

struct lp_worker;

/* It takes over `members->world_ranks`. With NULL, it uses the job's communicator. */
struct lp_worker *lp_worker_start(const struct lp_members *members);

void lp_worker_submit(struct lp_worker *worker, struct lp_sum *sum);

/* Returns at once. The worker runs the sums that it has, and then frees itself. */
void lp_worker_stop(struct lp_worker *worker);

/* How many have been started and not stopped. */
int lp_workers_in_use(void);

/* Collective: stops all workers, and waits for them. */
void lp_workers_finish(void);

#endif
