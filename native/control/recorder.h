/* The flight recorder: a rank's latest collectives, and the lines that an error shows of them. */
#ifndef LP_CONTROL_RECORDER_H
#define LP_CONTROL_RECORDER_H

#include <stdatomic.h>
#include <stdbool.h>

#include "control/signature.h"

enum { LP_CALLS_REMEMBERED = 64, LP_ACTIVITY_BYTES = 96 };

/* Where a rank is in its sequence of calls. It can be sent. */
struct lp_position {
    uint64_t call; /* the latest that it has entered */
    float seconds; /* since it entered that call or, if it has finished it, since then */
    uint8_t has_finished;
    char awaits[LP_ACTIVITY_BYTES]; /* a send or receive that has long been pending, or empty */
};

/* The monitor's lock guards all but `finished_at`. */
struct lp_recorder {
    uint64_t call;
    _Atomic double finished_at; /* of that call; 0 until then */
    struct lp_record {
        struct lp_signature signature;
        double entered_at;
    } records[LP_CALLS_REMEMBERED];
    char awaits[LP_ACTIVITY_BYTES];
    double awaits_noted_at;
};

void lp_recorder_init(struct lp_recorder *recorder);

static inline void lp_recorder_enter(struct lp_recorder *recorder,
                                     const struct lp_signature *signature, double now)
{
    recorder->call = signature->call;
    struct lp_record *record = &recorder->records[signature->call % LP_CALLS_REMEMBERED];
    record->signature = *signature;
    record->entered_at = now;
    atomic_store_explicit(&recorder->finished_at, 0, memory_order_relaxed);
}

/* The note soon lapses, so whoever waits repeats it. */
void lp_recorder_note_message(struct lp_recorder *recorder, const char *description);

/* NULL if this rank has not made that call yet, or made it long ago. */
const struct lp_signature *lp_recorder_find(const struct lp_recorder *recorder, uint64_t call);

struct lp_position lp_recorder_position(const struct lp_recorder *recorder);

/* These append lines to the message in `text`, and leave out the oldest calls where room is short.
 * `rank` is the recorder's. */

/* The calls that led up to `theirs`, and both ranks' versions of that one. */
void lp_recorder_explain_mismatch(const struct lp_recorder *recorder, int rank, int other,
                                  const struct lp_signature *theirs, char *text, size_t bytes);

/* The latest calls, and how far the rank `other` has come with them, unless `position` is NULL. */
void lp_recorder_explain_stall(const struct lp_recorder *recorder, int rank, int other,
                               const struct lp_position *position, char *text, size_t bytes);

#endif
