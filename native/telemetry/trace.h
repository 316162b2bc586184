/* A rank's trace of one communicator, as events of the Chrome trace format.
 * docs/reference/traces.md lists them. */
#ifndef LP_TELEMETRY_TRACE_H
#define LP_TELEMETRY_TRACE_H

#include "control/monitor.h"
#include "telemetry/phases.h"

struct lp_trace {
    struct lp_trace_file *file;
    const lpcoll_options *options;
    const struct lp_peers *peers;
    struct lp_monitor *monitor;
    struct lp_phases phases;        /* of the collective that runs */
    struct lp_clock_offset written; /* the writer's */
    _Atomic uint64_t messages;
};

/* What LPCOLL_TRACE and LPCOLL_TRACE_MIB ask for. */
struct lp_trace_settings {
    char *folder; /* absolute, for free(); NULL for no trace */
    uint64_t most_bytes;
};

lpcoll_result lp_trace_read_settings(struct lp_trace_settings *settings);

/* NULL, with a warning, if the file cannot be made. */
struct lp_trace *lp_trace_open(const struct lp_trace_settings *settings,
                               const lpcoll_options *options, const struct lp_peers *peers,
                               struct lp_monitor *monitor);
void lp_trace_close(struct lp_trace *trace);

/* ---- From the thread that runs a collective ---- */

/* Since the call before, the process has waited for so many seconds `elsewhere` in lpcoll, and
 * `outside` it. */
void lp_trace_begin_call(struct lp_trace *trace, const struct lp_signature *signature, double now,
                         double elsewhere, double outside);
void lp_trace_link(struct lp_trace *trace, const struct lp_link_sample *sample,
                   const char *transport, uint64_t bytes_sent, double seconds);
void lp_trace_end_call(struct lp_trace *trace, const lpcoll_stats *stats, double now);

/* With this thread's latest error. The file gets it at once, as the process may be about to end. */
void lp_trace_fail_call(struct lp_trace *trace, uint64_t call);

/* ---- From any thread ---- */

struct lp_traced_message {
    uint64_t id; /* set by lp_trace_begin_message */
    bool sends;
    int peer;
    int64_t tag;
    uint64_t bytes;
};

void lp_trace_begin_message(struct lp_trace *trace, struct lp_traced_message *message, double now);

/* If it has failed, with this thread's latest error. */
void lp_trace_end_message(struct lp_trace *trace, const struct lp_traced_message *message,
                          const lpcoll_stats *stats, double now);

#endif
