/* A process's listeners, once it is open to newcomers, and the newcomers that wait there.
 *
 * It passes from a communicator to its successor, so that the address stays valid. While a job
 * grows, the two use it side by side. Whichever connector accepts a connection reads the first
 * hello, and leaves here one that names somebody else. The port has no thread of its own, and every
 * function is safe from any thread. */
#ifndef LP_BOOTSTRAP_JOIN_PORT_H
#define LP_BOOTSTRAP_JOIN_PORT_H

#include "bootstrap/join/message.h"
#include "bootstrap/listeners.h"

/* Those beyond are turned away, and try again. */
enum { LP_MOST_NEWCOMERS = 64 };

struct lp_port;

/* Takes over the listeners if it succeeds. The caller has the one reference. */
lpcoll_result lp_port_create(const struct lp_listeners *listeners,
                             const struct lp_addresses *announced, const char *terms,
                             struct lp_port **port);

/* Both take NULL. The last release closes the listeners, and hangs up on the newcomers. */
struct lp_port *lp_port_retain(struct lp_port *port);
void lp_port_release(struct lp_port *port);

/* These never change. */
const struct lp_listeners *lp_port_listeners(const struct lp_port *port);
const struct lp_addresses *lp_port_announced(const struct lp_port *port);
const char *lp_port_terms(const struct lp_port *port);

/* The one of its addresses that other hosts are most likely to reach. */
void lp_port_format(const struct lp_port *port, char text[LP_ADDRESS_TEXT_BYTES]);

/* ---- Connections ---- */

/* Takes ownership of a socket whose first hello has brought that name. */
void lp_port_route(struct lp_port *port, int fd, const struct lp_secret *name);

/* The connections for one communicator that the connector of another has accepted. */
struct lp_inbox;

lpcoll_result lp_inbox_open(struct lp_port *port, const struct lp_secret *name,
                            struct lp_inbox **inbox);
void lp_inbox_close(struct lp_inbox *inbox);

/* Take connections when this descriptor is readable, until there is none: -1. */
int lp_inbox_doorbell(const struct lp_inbox *inbox);
int lp_inbox_take(struct lp_inbox *inbox);

/* ---- Newcomers ---- */

struct lp_newcomer {
    struct lp_join_link link;
    char process[96]; /* for messages; empty until it has applied */
    bool is_lent;
};

/* Lends out those that have applied, oldest first, and returns their number. */
int lp_port_lend(struct lp_port *port, struct lp_newcomer *newcomers[LP_MOST_NEWCOMERS]);

/* Each goes on waiting in its old place, unless its link has been closed. */
void lp_port_take_back(struct lp_port *port, struct lp_newcomer **newcomers, int count);

#endif
