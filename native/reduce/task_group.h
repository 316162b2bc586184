/* A piece with all its tasks out at once, for executors that run them side by side, or later. */
#ifndef LP_REDUCE_TASK_GROUP_H
#define LP_REDUCE_TASK_GROUP_H

#include "reduce/reducer.h"

struct lp_task_group {
    struct lp_reduction reduction;
    struct lp_task tasks[LP_MOST_TILES_PER_PIECE];
    struct lp_buffer copy; /* zero at first, and kept from piece to piece; free() its start */
};

/* As lp_reduction_describe: the tasks get their places in the arrays, and cannot run. */
void lp_task_group_describe(struct lp_task_group *group, struct lp_reducer *reducer,
                            const struct lp_piece *piece);

/* As lp_reduction_open. */
lpcoll_result lp_task_group_open(struct lp_task_group *group, struct lp_reducer *reducer,
                                 const struct lp_piece *piece, char *sums);

/* Copies what the tasks have received, so that they may run after the frame has been released. */
lpcoll_result lp_task_group_retain(struct lp_task_group *group);

/* Once all tasks have run, on any thread: does the copying that is left, a relay's included. */
void lp_task_group_complete_message(struct lp_task_group *group);

/* Once all tasks have run. */
lpcoll_result lp_task_group_close(struct lp_task_group *group);

#endif
