/* Runs the tasks of a call whose arrays are on a GPU: on the kernels where they serve, and by
 * staging where they do not.
 *
 * The pipeline foretells which pieces will read the input, and the runner begins a few of them
 * early. So the device copies or encodes while the host computes and sends. */
#ifndef LP_CUDA_EXECUTOR_H
#define LP_CUDA_EXECUTOR_H

#include "cuda/offload.h"
#include "reduce/thread_pool.h"

/* The pipeline's two cursors move independently, so each has its own pieces to come. */
enum { LP_RUNNER_LANES = 2, LP_RUNNER_AHEAD = 4 };

struct lp_piece {
    const struct lp_step *step;
    uint64_t index;
};

struct lp_foresight {
    /* The next piece of the lane whose step adds the input; false if there is none. */
    bool (*next)(void *context, int lane, struct lp_piece *piece);
    void *context;
};

struct lp_begun_piece {
    struct lp_piece piece;
    struct lp_cuda_slot *mirror; /* or NULL, if none of its tasks is staged */
    struct lp_cuda_slot *launch; /* or NULL; only a step without sources can be launched early */
};

struct lp_cuda_runner {
    struct lp_stream_context *stream;
    const struct lp_layout *layout;
    const struct lp_schedule *schedule;
    struct lp_thread_pool *team; /* or NULL */
    struct lp_scratch *scratch;
    struct lp_foresight foresight;

    /* Zero at first. */
    bool uses_kernels;
    struct lp_offload offload;
    struct lp_lane {
        struct lp_begun_piece pieces[LP_RUNNER_AHEAD];
        uint64_t begun, taken;
    } lanes[LP_RUNNER_LANES];
    struct lp_begun_piece summing; /* from the first of a step's sources to the last */
};

lpcoll_result lp_runner_start(struct lp_cuda_runner *runner);

/* `tasks` are all of the piece's, and `peer` sent what they have received. On return they have
 * their outcomes and payloads, but their results may still be on the way to the arrays. */
lpcoll_result lp_runner_run(struct lp_cuda_runner *runner, const struct lp_work *work,
                            uint64_t piece, int peer, struct lp_task *tasks, size_t count);

lpcoll_result lp_runner_finish(struct lp_cuda_runner *runner);

#endif
