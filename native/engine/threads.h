/* How many threads a rank takes for the link that it has, and whether they keep up with it. */
#ifndef LP_ENGINE_THREADS_H
#define LP_ENGINE_THREADS_H

#include <stdbool.h>

/* The rate, in bit/s, at which one rank can drive a link that has `bits_per_second` for it. */
double lp_usable_rate(double bits_per_second, bool on_sockets);

/* For "auto": as many as the usual codecs need for that rate, of the rank's own processors. */
int lp_threads_for(double usable_rate, int own_cpus);

/* One thread adds and copies as fast as a slower link carries. */
bool lp_exact_needs_threads(double usable_rate);

/* ---- Noticing a codec that is slower than none ---- */

/* Of one large call with a codec, in seconds. */
struct lp_call_times {
    double elapsed;
    double busy;  /* with arithmetic, which no wait for a late rank is part of */
    double exact; /* what the links would have taken for the values as they are */
};

/* All zero at first. */
struct lp_slowness {
    int calls; /* in a row that were slowed */
    struct lp_call_times total;
};

/* True for the call that makes it certain. */
bool lp_slowness_add(struct lp_slowness *slowness, struct lp_call_times call);

/* With so many, the arithmetic would take half of the time that `exact` does. */
int lp_slowness_threads_needed(const struct lp_slowness *slowness, int threads);

#endif
