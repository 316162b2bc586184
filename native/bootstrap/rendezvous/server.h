/* Rank 0's end of a rendezvous at an address. It never blocks.
 *
 * A connection counts only once it has sent a whole JOIN. Until then it is a stranger, which can
 * delay nothing and end nothing. So is a rank with the wrong key, since it can prove nothing. */
#ifndef LP_BOOTSTRAP_RENDEZVOUS_SERVER_H
#define LP_BOOTSTRAP_RENDEZVOUS_SERVER_H

#include "base/key.h"
#include "bootstrap/listeners.h"
#include "bootstrap/rendezvous/message.h"

struct lp_server;

/* Takes over the listeners. `all` has `bytes` for each rank, of which rank 0's are filled in.
 * Destroy it even after a failure. */
lpcoll_result lp_server_create(struct lp_listeners *listeners, const struct lp_key *key, int size,
                               void *all, size_t bytes, struct lp_server **server);
void lp_server_destroy(struct lp_server *server);

/* Call advance when this descriptor is readable, and every 0.1 s. */
int lp_server_fd(const struct lp_server *server);

/* LPCOLL_PENDING until the kernel has the result for every rank. After a failure it stays so for a
 * moment, so that ranks that are a little late learn why. `progressed` is set while the result
 * is going out. */
lpcoll_result lp_server_advance(struct lp_server *server, bool *progressed);

/* Writes whom it waits for, and returns the lowest of those ranks. */
int lp_server_describe_awaited(const struct lp_server *server, char *text, size_t bytes);

/* Who was last turned away for its key, in words; or "". */
const char *lp_server_refusal(const struct lp_server *server);

/* Tells the ranks that have come of this thread's latest error, unless it has failed before. Raises
 * the first of the two. */
lpcoll_result lp_server_fail(struct lp_server *server);

#endif
