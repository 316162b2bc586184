/* The arithmetic of a step, for one tile: decode, add, encode and store while it is in cache.
 *
 * The tasks of a piece share no memory that they write, so they may run in any order, or at once.
 */
#ifndef LP_REDUCE_TASK_H
#define LP_REDUCE_TASK_H

#include "base/bytes.h"
#include "call/layout.h"
#include "call/message.h"
#include "reduce/sketch.h"
#include "reduce/work.h"

enum { LP_WIDE_TILE_BYTES = sizeof(double) * LP_TILE_VALUES };

/* One for each thread. Nothing in it lasts from one task to the next. */
struct lp_scratch {
    _Alignas(64) char values[LP_WIDE_TILE_BYTES];
    char term[LP_WIDE_TILE_BYTES];
    char plain[LP_WIDE_TILE_BYTES]; /* a payload as `exact` has it, under a lossless codec */
    char codec[LP_CODEC_SCRATCH_BYTES];
    struct lp_run_table runs;
};

/* Replaces wide addition, for the simulator's study of narrow accumulators. */
struct lp_adder {
    /* sum = left + term. `left` is NULL or the rank's own input if `first`, and `sum` if not.
     * `offset` is where the tile's sum lies among those of its piece. */
    void (*add)(struct lp_adder *self, const struct lp_codec *codec, const struct lp_tile *tile,
                size_t offset, bool first, const void *left, const void *term, void *sum);
};

struct lp_task {
    struct lp_span span;
    const char *input; /* each may be NULL, as in its segment */
    char *output;
    float *residual;
    const char *base;
    struct lp_dealing dealing; /* where its tile lies in those four */
    size_t sum_offset;         /* among the sums of its piece */
    struct lp_bytes received;  /* its payload from the source */
    enum lp_tile_format received_format;
    void *produced;                    /* where its own payload goes, or NULL */
    struct lp_sketched_tile *sketched; /* NULL for most */

    /* The outcome; zero at first. */
    bool malformed; /* the payload that was received */
    enum lp_tile_format produced_format;
    size_t produced_bytes;
    double squared_error, squared_norm, squared_input;
};

/* Tells the random numbers of one rounding of a shard from those of the others. */
static inline uint32_t lp_step_stream(const struct lp_step *step)
{
    return (uint32_t)step->stage * LPCOLL_MAX_RANKS + (uint32_t)step->author;
}

/* It needs only this rank's input, and only sends. */
static inline bool lp_step_is_leaf(const struct lp_step *step)
{
    return step->role == LP_PARTIAL && step->source_count == 0 && !step->kept;
}

/* Without a codec, what it sends is this rank's input as it stands. */
static inline bool lp_step_sends_input(const struct lp_call *call, const struct lp_step *step)
{
    return lp_step_is_leaf(step) || (step->source_count == 0 && !call->spec.reduces);
}

static inline bool lp_step_only_stores(const struct lp_call *call, const struct lp_step *step)
{
    return step->role == LP_RELAY || (step->role == LP_RESULT && !call->spec.reduces);
}

/* A result that is rounded is encoded even if it goes nowhere. */
static inline bool lp_step_makes_message(const struct lp_step *step)
{
    return step->target_count > 0 || step->kept || (step->role == LP_RESULT && !step->exact);
}

static inline struct lp_task lp_task_for(struct lp_span span, size_t sum_offset)
{
    const struct lp_segment *segment = span.segment;
    return (struct lp_task){
        .span = span,
        .input = segment->input,
        .output = segment->output,
        .residual = segment->residual,
        .base = segment->base,
        .dealing = lp_span_dealing(span),
        .sum_offset = sum_offset,
    };
}

/* Where its tile starts in the output, which must not be dealt. */
static inline char *lp_task_output(const struct lp_task *task)
{
    return task->output + task->dealing.first * task->span.segment->value_bytes;
}

void lp_task_run(const struct lp_work *work, struct lp_task *task, struct lp_scratch *scratch);

/* What a finished task adds to its array's measures. */
struct lp_measures lp_task_measures(const struct lp_work *work, const struct lp_task *task);

/* The largest payload that the task makes. */
size_t lp_task_bound(const struct lp_work *work, const struct lp_task *task);

/* For a source's message that is malformed. */
lpcoll_result lp_refuse_frame(int peer);

/* ---- The rules that a GPU's kernels follow too ---- */

/* As in lp_tile. */
uint64_t lp_task_key(const struct lp_work *work, const struct lp_task *task, uint32_t stream);

/* What the step's rounding errors count in the residual; 0 if this rank keeps none. */
double lp_residual_factor(const struct lp_work *work, const struct lp_segment *segment);

/* Results beyond float16's range saturate up to this magnitude; 0 if none do. */
float lp_saturation_limit(const struct lp_work *work, const struct lp_segment *segment);

/* That of the step's payloads, where no codec applies. */
static inline enum lp_tile_format lp_plain_format(const struct lp_work *work,
                                                  const struct lp_segment *segment)
{
    /* One rank's input loses nothing in the array's own type. */
    bool only_input = work->step->source_count == 0 && !segment->residual;
    return work->step->role == LP_PARTIAL && !only_input ? LP_TILE_WIDE : LP_TILE_NATIVE;
}

/* Its codec is so wide that some tiles may have to travel plain. */
bool lp_may_exceed_plain(const struct lp_segment *segment);

#endif
