/* The transports, best first. A transport's kind is its place in the table. */
#ifndef LP_TRANSPORT_TABLE_H
#define LP_TRANSPORT_TABLE_H

#include "base/key.h"
#include "transport/transport.h"

#define LP_TRANSPORT_TABLE(ROW)                                                                    \
    ROW(lp_transport_shm)                                                                          \
    ROW(lp_transport_verbs)                                                                        \
    ROW(lp_transport_ipoib)                                                                        \
    ROW(lp_transport_tcp)

#define LP_DECLARE_TRANSPORT(ops) extern const struct lp_transport_ops ops;
LP_TRANSPORT_TABLE(LP_DECLARE_TRANSPORT)

#define LP_TRANSPORT_KIND(ops) ops##_kind,
enum { LP_TRANSPORT_TABLE(LP_TRANSPORT_KIND) LP_TRANSPORT_COUNT };
enum { LP_ANY_TRANSPORT = -1 };

extern const struct lp_transport_ops *const lp_transports[LP_TRANSPORT_COUNT];

/* The kind that `name` stands for, as a person types it; else, as for "auto", LP_ANY_TRANSPORT. */
int lp_transport_find(const char *name);

/* Whether `name` is "auto" or a transport's. */
lpcoll_result lp_transport_check_name(const char *name);

/* Fails if a job with that key may not use this kind, which may be LP_ANY_TRANSPORT. */
lpcoll_result lp_transport_check_key(int kind, const struct lp_key *key);

/* Such as "shm+tcp", for a set with one bit for each kind. The string is static. */
const char *lp_transport_names(unsigned kinds);

/* Lines for a person: what each transport finds on this host. */
void lp_transports_describe(FILE *report);

#endif
