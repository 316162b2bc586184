/* Dials an endpoint until the server of a rendezvous answers there. It never blocks.
 *
 * All of a name's addresses are tried at once, and the name is resolved again and again: rank 0 may
 * not have started yet, or have started on another host. */
#ifndef LP_BOOTSTRAP_RENDEZVOUS_DIALER_H
#define LP_BOOTSTRAP_RENDEZVOUS_DIALER_H

#include <poll.h>

#include "base/key.h"
#include "bootstrap/rendezvous/lookup.h"
#include "bootstrap/rendezvous/message.h"

/* Times are running time. */
struct lp_dialer_route {
    int fd;       /* or -1 between attempts */
    int outcome;  /* the errno of the latest attempt to fail, ENODATA for silence; or 0 */
    double since; /* of the attempt */
    double next_attempt;
    bool is_unprotected; /* this process has a key, and what answers speaks no TLS */
    struct lp_rendezvous_reader reader;
};

struct lp_dialer {
    const struct lp_endpoint *endpoint;
    const struct lp_key *key;
    double began, longest_pause;
    struct lp_lookup *lookup; /* in progress, or NULL */
    double next_lookup;
    const char *lookup_problem; /* of the latest, or NULL */
    struct lp_addresses addresses;
    struct lp_dialer_route routes[LP_MAX_ADDRESSES]; /* by address */
};

/* `size` ranks may be dialling. */
void lp_dialer_init(struct lp_dialer *dialer, const struct lp_endpoint *endpoint,
                    const struct lp_key *key, int size);

/* Ends all attempts. Advancing it starts them again. */
void lp_dialer_stop(struct lp_dialer *dialer);

/* Goes back to the shortest pause. */
void lp_dialer_hurry(struct lp_dialer *dialer);

/* LPCOLL_PENDING until it has a socket for the caller, and the WELCOME that came on it.
 * LPCOLL_ERROR_MISMATCH if the server does not hold the same key. */
lpcoll_result lp_dialer_advance(struct lp_dialer *dialer, int *fd,
                                struct lp_rendezvous_header *welcome);

/* Writes up to LP_MAX_ADDRESSES events to wait for, and returns their number. */
size_t lp_dialer_arm(const struct lp_dialer *dialer, struct pollfd *events);

/* Writes why there is no connection. True if that is more than a rank 0 that is late. */
bool lp_dialer_explain(const struct lp_dialer *dialer, char *text, size_t bytes);

#endif
