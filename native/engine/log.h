/* Logs the choices that an engine makes, for LPCOLL_LOG. */
#ifndef LP_ENGINE_LOG_H
#define LP_ENGINE_LOG_H

#include "engine/engine.h"

void lp_log_addresses(const struct lp_engine *engine);

/* For links that have just become ready. */
void lp_log_threads(const struct lp_engine *engine);
void lp_log_links(struct lp_engine *engine, const int *peers, int count);

/* Says nothing of a call that is like a recent one. */
void lp_log_call(struct lp_engine *engine, const struct lp_signature *signature);

#endif
