/* The processors that a process may use, and its share of them among a machine's ranks. */
#ifndef LP_BASE_CPUS_H
#define LP_BASE_CPUS_H

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>

enum { LP_CPU_MASK_BITS = 384 };

/* Plain data that ranks exchange. */
struct lp_cpus {
    uint64_t mask[LP_CPU_MASK_BITS / 64]; /* its affinity; higher numbers wrap around */
    uint64_t cgroup;                      /* the one that sets the quota */
    double quota;                         /* in processors; 0 if there is none */
};

/* Of the calling thread. `root` stands before /proc and /sys, and is "" but in tests. */
void lp_cpus_find(const char *root, struct lp_cpus *cpus);

/* Zero at first. */
struct lp_cpu_share {
    uint16_t users[LP_CPU_MASK_BITS];
    int quota_users;
};

/* For each rank on the machine, this one too. */
void lp_cpu_share_count(struct lp_cpu_share *share, const struct lp_cpus *mine,
                        const struct lp_cpus *theirs);

/* How many processors that leaves to the rank: at least one. */
int lp_cpu_share_own(const struct lp_cpu_share *share, const struct lp_cpus *mine);

/* The least that this process has been told so far. A communicator of some of a job's ranks does
 * not see the others, but an earlier one may have. */
int lp_cpu_share_remember(int own);

/* Narrows `cpus` to the NUMA nodes of the calling thread and of `node`, which may be negative,
 * unless that would leave fewer than `threads`. */
void lp_cpus_keep_near(const char *root, int node, int threads, cpu_set_t *cpus);

#endif
