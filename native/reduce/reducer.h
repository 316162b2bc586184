/* A step, for one piece and one source: takes the source's message apart into tasks, and puts the
 * step's own message together from their outcomes. Every executor and the simulator run on this,
 * which is why their bits agree. */
#ifndef LP_REDUCE_REDUCER_H
#define LP_REDUCE_REDUCER_H

#include "reduce/task.h"
#include "transport/iovec.h"

/* One rank's part in one schedule. */
struct lp_reducer {
    const struct lp_layout *layout;
    const struct lp_schedule *schedule;
    struct lp_adder *adder; /* or NULL */

    double carried_error, carried_norm;     /* from the earlier sources of the current piece */
    struct lp_sketched_tile carried_sketch; /* likewise, of the piece that was last closed */
    /* By tile, so that their sum does not depend on the order in which pieces complete. Whoever
     * runs the call supplies lp_reducer_measure_count() zeros, or NULL if that is 0. */
    struct lp_measures *measures;
};

size_t lp_reducer_measure_count(const struct lp_reducer *reducer);

/* Adds them to the call's, once all pieces are complete. */
void lp_reducer_report_measures(const struct lp_reducer *reducer);

/* A piece's sources come in order, with only steps that have no sources in between. */
struct lp_piece {
    const struct lp_step *step;
    uint64_t index; /* in the step's shard */
    int source;     /* among the step's; a step without sources runs once, with 0 */
    struct lp_bytes received;
    bool is_lent;      /* that stays until the piece is complete */
    bool is_scattered; /* as lp_reducer_scatter() says; the message lacks those payloads */
    /* With the last source, the step's own message goes here; there is room for
     * lp_layout_capacity(). NULL if the step makes none, and may be for a result without a codec.
     */
    void *produced;
    /* NULL, or gets the message's address once it is complete. That is `produced`, unless the
     * executor has a better place. */
    const void **published;
};

/* A piece between its opening and its closing. */
struct lp_reduction {
    struct lp_work work;
    struct lp_piece piece;
    size_t task_count;

    /* The rest is the reducer's. */
    struct lp_reducer *reducer;
    struct lp_message received, produced;
    double inherited_error, inherited_norm; /* from this source and the earlier ones */
    size_t sketched_task;                   /* SIZE_MAX for none */
    struct lp_sketched_tile sketched;
    struct lp_bytes unread;
    size_t tasks_made, tasks_collected;
    int parts_scattered;
    size_t reserved; /* bytes of the message, with room for the tasks that are not yet collected */
};

/* Sets only `work`, `piece` and `task_count`, which need no message. */
void lp_reduction_describe(struct lp_reduction *reduction, struct lp_reducer *reducer,
                           const struct lp_piece *piece);

/* Checks the form of the received message. `sums` lasts from the piece's first source to its last,
 * and has LP_ACCUMULATOR_BYTES. */
lpcoll_result lp_reduction_open(struct lp_reduction *reduction, struct lp_reducer *reducer,
                                const struct lp_piece *piece, char *sums);

/* Each of these task_count times, in the tiles' order, so that not even the error estimate depends
 * on who ran what. Any number of tasks may be out at once. */
struct lp_task lp_reduction_next_task(struct lp_reduction *reduction);
lpcoll_result lp_reduction_collect(struct lp_reduction *reduction, const struct lp_task *task);

/* Adds the outcome of task `index` to the reducer's measures. Only on the thread that runs the
 * call: a piece's sources share those, and after a failure the reducer is gone before the pool is
 * idle. */
void lp_reduction_measure(const struct lp_reduction *reduction, size_t index,
                          const struct lp_task *task);

/* Completes the message, and publishes it. Only a piece's last source needs this. */
void lp_reduction_close(struct lp_reduction *reduction);

/* Any time before the close, on any thread: copies a relay's message, and does nothing for other
 * steps. That is then complete, and may be published early. */
void lp_reduction_forward(const struct lp_reduction *reduction);
void lp_reduction_publish(struct lp_reduction *reduction);

/* What one thread needs to run pieces. */
struct lp_reducer_memory {
    char sums[LP_ACCUMULATOR_BYTES];
    struct lp_scratch scratch;
};

/* All of the above on this thread, a tile at a time. */
lpcoll_result lp_reducer_run(struct lp_reducer *reducer, const struct lp_piece *piece,
                             struct lp_reducer_memory *memory);

/* Makes the message of a step whose values lie ready on the host and travel as they are: those of
 * the input if lp_step_sends_input(), and else those of the output. Large payloads are left to
 * `iovec`. */
void lp_reducer_gather(const struct lp_reducer *reducer, const struct lp_piece *piece,
                       struct lp_iovec *iovec);

/* The header of such a message. */
struct lp_message lp_reducer_plain_header(const struct lp_reducer *reducer,
                                          const struct lp_piece *piece);

/* For a step that only stores what its source sends so: where the large payloads of the message
 * belong, if it starts `offset` bytes into a frame. Returns the message's size. */
size_t lp_reducer_scatter(const struct lp_reducer *reducer, const struct lp_piece *piece,
                          size_t offset, struct lp_scatter *scatter);

/* The estimate, from the sums over some results. */
double lp_relative_error(double squared_error, double squared_norm);

/* That for all results stored so far. */
double lp_reducer_relative_error(const struct lp_reducer *reducer);

#endif
