/* One run of a plan. The caller makes the three phases in order, and between them moves the bytes:
 *
 *     encode, all-to-all, reduce, all-gather, decode
 *
 * Any failure but a bad argument ends the exchanger's communicator. */
#ifndef LP_EXCHANGE_EXCHANGE_H
#define LP_EXCHANGE_EXCHANGE_H

#include "exchange/plan.h"

struct lp_exchange;

/* There is a nonce for each call, as in lp_context, and none is 0. */
lpcoll_result lp_exchange_create(const struct lp_plan *plan, const uint64_t *nonces,
                                 struct lp_exchange **exchange);

/* At any time. It waits for nothing. */
void lp_exchange_free(struct lp_exchange *exchange);

/* The buffers have the plan's sizes, and are where its arrays are. On a GPU each phase is at most
 * one launch on `stream`, which the caller has ordered after the phase before. */
lpcoll_result lp_exchange_encode(struct lp_exchange *exchange, uintptr_t chunks_out,
                                 uintptr_t stream);
lpcoll_result lp_exchange_reduce(struct lp_exchange *exchange, uintptr_t chunks_in, uintptr_t row,
                                 uintptr_t stream);
lpcoll_result lp_exchange_decode(struct lp_exchange *exchange, uintptr_t rows, uintptr_t stream);

/* After the last phase: LPCOLL_PENDING while a GPU is at work. Fails if a payload was malformed. */
lpcoll_result lp_exchange_test(struct lp_exchange *exchange);

/* Waits for that, and gives each call's lpcoll_stats.relative_error, and the measures of all
 * calls' arrays in turn. */
lpcoll_result lp_exchange_wait(struct lp_exchange *exchange, double *relative_errors,
                               struct lp_measures *measures);

#endif
