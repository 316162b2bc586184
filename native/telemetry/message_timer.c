#include "telemetry/message_timer.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/util.h"

/* A blocking send of up to so many bytes seldom waits, and takes hardly longer than timing it. */
enum { UNTIMED_SEND_BYTES = 4096 };

void lp_message_timer_start(struct lp_message_timer *timer, struct lp_telemetry *telemetry,
                            bool blocking)
{
    bool is_brief = blocking && timer->message.sends && timer->message.bytes <= UNTIMED_SEND_BYTES;
    timer->start = is_brief && !telemetry->trace ? 0 : lp_now();
    atomic_init(&timer->awaited_since, blocking ? timer->start : 0);
    if (telemetry->trace)
        lp_trace_begin_message(telemetry->trace, &timer->message, timer->start);
}

void lp_message_timer_await(struct lp_message_timer *timer)
{
    if (atomic_load_explicit(&timer->awaited_since, memory_order_relaxed) == 0)
        atomic_store_explicit(&timer->awaited_since, lp_now(), memory_order_relaxed);
}

void lp_message_timer_note_stall(const struct lp_message_timer *timer,
                                 struct lp_telemetry *telemetry)
{
    const struct lp_traced_message *message = &timer->message;
    char peer[24] = "any rank", description[LP_ACTIVITY_BYTES];
    if (message->peer != LPCOLL_ANY_RANK)
        snprintf(peer, sizeof peer, "rank %d", message->peer);
    snprintf(description, sizeof description, "a %s %s with tag %" PRId64,
             message->sends ? "send to" : "recv from", peer, message->tag);
    lp_monitor_note_message(telemetry->monitor, description);
}

void lp_message_timer_stop(const struct lp_message_timer *timer, struct lp_telemetry *telemetry,
                           int peer, lpcoll_stats *stats)
{
    double awaited_since = atomic_load_explicit(&timer->awaited_since, memory_order_relaxed);
    double now = timer->start > 0 || awaited_since > 0 ? lp_now() : 0;
    if (stats) {
        stats->seconds = timer->start > 0 ? now - timer->start : 0;
        stats->wait_seconds = awaited_since > 0 ? now - awaited_since : 0;
        lp_telemetry_count_message(telemetry, peer, stats);
    }
    if (telemetry->trace) {
        struct lp_traced_message message = timer->message;
        message.peer = peer;
        lp_trace_end_message(telemetry->trace, &message, stats, now);
    }
}
