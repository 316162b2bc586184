/* The line at the end of the job: what was taken, and what that saved. */
#ifndef LP_PRELOAD_REPORT_H
#define LP_PRELOAD_REPORT_H

#include <lpcoll.h>
#include <stdbool.h>

/* Counts this rank's part in a sum. Exactly one of its ranks is the first. */
void lp_report_count(const lpcoll_stats *stats, bool is_double, bool is_first_rank);

/* Collective, once no sum is running. */
void lp_report_print(void);

#endif
