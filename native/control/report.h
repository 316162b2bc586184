/* What a rank tells rank 0 in a survey (survey.h). */
#ifndef LP_CONTROL_REPORT_H
#define LP_CONTROL_REPORT_H

#include <stdint.h>

enum { LP_REPORT_LINKS = 46 };

struct lp_clock_offset {
    double seconds;     /* to add to lp_now(), for rank 0's time */
    double uncertainty; /* infinite while it is unknown */
};

/* Seconds since set-up, as of the end of a call. */
struct lp_time_totals {
    double elapsed;
    double away;       /* between calls, or waiting for its GPU to come to one */
    double own;        /* of those, the ones in which it waited in no other call of lpcoll's */
    double waited;     /* for peers, in calls */
    uint64_t arrivals; /* the sum of the times at which it came to them: nanoseconds, modulo 2^64 */
};

/* What samples have shown of the link to a peer. A link is busy while bytes are on their way. */
struct lp_link_sample {
    int32_t peer;
    float bytes; /* delivered */
    float busy;  /* seconds between two samples at both of which it was busy */
    /* The same, with each interval divided among the rank's busy links; and again, counting the
     * intervals at one end of which it was busy. */
    float least_share, most_share;
};

struct lp_report {
    uint64_t call; /* that the survey has named */
    int32_t rank;
    int32_t process_id;
    int32_t job_rank, job_size;   /* in its process's largest communicator */
    struct lp_time_totals totals; /* all zero if the rank no longer knows them for that call */
    struct lp_clock_offset clock;
    float sampled; /* the seconds that the samples cover */
    uint16_t link_count;
    uint16_t omits_links; /* it has more than fit */
    struct lp_link_sample links[LP_REPORT_LINKS];
};

#endif
