/* Finds the host whose link is much slower than the others', from samples (sampler.h). */
#ifndef LP_TELEMETRY_SLOW_LINK_H
#define LP_TELEMETRY_SLOW_LINK_H

#include <stdbool.h>
#include <stddef.h>

/* An lp_link_sample, with both its ends. */
struct lp_link_measure {
    int sender, from_host, to_host;
    bool is_read_late; /* its receiver came late, so its acks may have too */
    double bytes, busy, least_share, most_share;
};

struct lp_slow_link {
    bool is_judged; /* there were samples enough */
    int host;       /* or -1 if none is slow */
    /* If only the one path from `host` to another was used, either end may be at fault. Else -1. */
    int other_host;
    bool sends_slowly, receives_slowly;
    double rate, usual_rate; /* in bit/s */
};

/* `seconds` is how long the samples took. Each sender's follow each other. Unless they are
 * `complete`, what a host receives cannot be judged. */
struct lp_slow_link lp_slow_link_find(const struct lp_link_measure *links, size_t count,
                                      int host_count, double seconds, bool complete);

#endif
