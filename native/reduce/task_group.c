#include "reduce/task_group.h"

#include <string.h>

void lp_task_group_describe(struct lp_task_group *group, struct lp_reducer *reducer,
                            const struct lp_piece *piece)
{
    lp_reduction_describe(&group->reduction, reducer, piece);
    for (size_t i = 0; i < group->reduction.task_count; i++)
        group->tasks[i] =
            lp_task_for(lp_layout_tile(reducer->layout, piece->step->shard, piece->index, i), 0);
}

lpcoll_result lp_task_group_open(struct lp_task_group *group, struct lp_reducer *reducer,
                                 const struct lp_piece *piece, char *sums)
{
    LP_TRY(lp_reduction_open(&group->reduction, reducer, piece, sums));
    for (size_t i = 0; i < group->reduction.task_count; i++)
        group->tasks[i] = lp_reduction_next_task(&group->reduction);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_task_group_retain(struct lp_task_group *group)
{
    struct lp_bytes message = group->reduction.piece.received;
    if (message.size == 0)
        return LPCOLL_SUCCESS;
    LP_TRY(lp_buffer_reserve(&group->copy, message.size));
    memcpy(group->copy.start, message.data, message.size);
    for (size_t i = 0; i < group->reduction.task_count; i++) {
        struct lp_bytes *payload = &group->tasks[i].received;
        payload->data =
            group->copy.start + ((const char *)payload->data - (const char *)message.data);
    }
    group->reduction.piece.received.data = group->copy.start;
    return LPCOLL_SUCCESS;
}

void lp_task_group_complete_message(struct lp_task_group *group)
{
    struct lp_reduction *reduction = &group->reduction;
    lp_reduction_forward(reduction);
    for (size_t i = 0; i < reduction->task_count && !group->tasks[i].malformed; i++)
        lp_reduction_collect(reduction, &group->tasks[i]);
}

lpcoll_result lp_task_group_close(struct lp_task_group *group)
{
    for (size_t i = group->reduction.tasks_collected; i < group->reduction.task_count; i++)
        LP_TRY(lp_reduction_collect(&group->reduction, &group->tasks[i]));
    for (size_t i = 0; i < group->reduction.task_count; i++)
        lp_reduction_measure(&group->reduction, i, &group->tasks[i]);
    lp_reduction_close(&group->reduction);
    return LPCOLL_SUCCESS;
}
