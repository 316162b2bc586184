/* Times one send or receive. */
#ifndef LP_TELEMETRY_MESSAGE_TIMER_H
#define LP_TELEMETRY_MESSAGE_TIMER_H

#include "telemetry/telemetry.h"

struct lp_message_timer {
    struct lp_traced_message message; /* as it was given */
    double start;                     /* 0 if it is not timed */
    _Atomic double awaited_since;     /* by a caller; 0 until then */
};

/* `message` is set. */
void lp_message_timer_start(struct lp_message_timer *timer, struct lp_telemetry *telemetry,
                            bool blocking);
void lp_message_timer_await(struct lp_message_timer *timer);

/* Tells the flight recorder, while a caller waits. */
void lp_message_timer_note_stall(const struct lp_message_timer *timer,
                                 struct lp_telemetry *telemetry);

/* One thread at a time. Fills in the times; `stats` is NULL after a failure. */
void lp_message_timer_stop(const struct lp_message_timer *timer, struct lp_telemetry *telemetry,
                           int peer, lpcoll_stats *stats);

#endif
