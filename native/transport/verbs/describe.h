#ifndef LP_TRANSPORT_VERBS_DESCRIBE_H
#define LP_TRANSPORT_VERBS_DESCRIBE_H

#include <stdio.h>

/* This host's rails, why its other ports are none, all their addresses, and the limit on pinned
 * memory. */
void lp_verbs_describe(FILE *report);

#endif
