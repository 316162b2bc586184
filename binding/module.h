/* What module.c adds to the core, for the package to use through cffi. */
#include "exchange/exchange.h"

/* Destructors for a pointer that the core may have filled in. With them, an object has its owner
 * before it exists, and no Python code runs to free it: a signal handler could interrupt that. */
void lp_free_comm_slot(lpcoll_comm **slot);
void lp_free_exchanger_slot(struct lp_exchanger **slot);
void lp_free_plan_slot(struct lp_plan **slot);
void lp_free_exchange_slot(struct lp_exchange **slot);
