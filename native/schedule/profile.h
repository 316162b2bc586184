/* How much work an algorithm makes on a topology, counted from its schedules. */
#ifndef LP_SCHEDULE_PROFILE_H
#define LP_SCHEDULE_PROFILE_H

#include "schedule/schedule.h"

/* What a rank does to shards. A message counts at both of its ends. "Rounded" means that a lossy
 * codec would apply. */
enum lp_op_kind {
    LP_LOCAL_EXACT, /* moved within a host */
    LP_LOCAL_ROUNDED,
    LP_REMOTE, /* moved between hosts, always rounded */
    LP_ENCODED,
    LP_DECODED,
    LP_ADDED,  /* where they came exact */
    LP_COPIED, /* or added, in place of those three, if there is no codec */
    LP_LOADED, /* from the input array */
    LP_STORED, /* in the output array */
    LP_OP_KINDS,
};

enum { LP_MESSAGE_KINDS = LP_REMOTE + 1 };

struct lp_load {
    double op_counts[LP_OP_KINDS]; /* of one rank */
    double port;                   /* shards through one host's port, in the busier direction */
};

struct lp_profile {
    int shards, roundings;
    int local_hops, remote_hops; /* stages whose messages all stay within hosts, and the others */
    struct lp_load busiest;      /* the most of each that any rank has in a call */
    struct lp_load path;         /* the same for each stage, summed over the stages */
    struct lp_load mean;         /* over the ranks; without the port */
    /* Of the messages of each kind, the share that hold partial sums of several ranks. */
    double sum_share[LP_MESSAGE_KINDS];
};

lpcoll_result lp_profile_count(struct lp_profile *profile, const struct lp_algorithm *algorithm,
                               const struct lp_topology *topology);

#endif
