/* A phase on the host's arrays. It reads and writes the slots that a GPU's jobs do. */
#ifndef LP_EXCHANGE_HOST_H
#define LP_EXCHANGE_HOST_H

#include "exchange/phase.h"

lpcoll_result lp_phase_run_on_host(const struct lp_phase *phase);

#endif
