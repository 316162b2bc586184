/* Divides a call into phases for its trace.
 *
 * Waiting, coding and copying take turns far more often than is worth recording. So only a long
 * wait is a phase by itself. The time between is cut into stretches, each named for what most of it
 * was, and neighbours of one name are joined. */
#ifndef LP_TELEMETRY_PHASES_H
#define LP_TELEMETRY_PHASES_H

#include "control/wait.h"

enum lp_phase_kind { LP_PHASE_TRANSFER, LP_PHASE_WAIT, LP_PHASE_CODEC, LP_PHASE_STREAM };

struct lp_phase {
    enum lp_phase_kind kind;
    int peer; /* that it waited for last, or LP_NO_RANK */
    double since, until;
    double wait_seconds, codec_seconds;
};

struct lp_phases {
    void (*emit)(void *context, const struct lp_phase *phase);
    void *context;
    struct lp_phase joined;  /* not yet emitted */
    struct lp_phase stretch; /* it follows that */
};

void lp_phases_begin(struct lp_phases *phases, double now);
void lp_phases_add_wait(struct lp_phases *phases, struct lp_pause pause);
void lp_phases_add_codec(struct lp_phases *phases, double since, double until);

/* The call has waited for its GPU's stream, from its start until now. */
void lp_phases_add_stream(struct lp_phases *phases, double now);
void lp_phases_end(struct lp_phases *phases, double now);

#endif
