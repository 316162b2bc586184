/* The end of a rendezvous at an address that dials rank 0. It never blocks.
 *
 * Rank 0 has one too. If the address leads to another rank 0, both learn of that. */
#ifndef LP_BOOTSTRAP_RENDEZVOUS_CLIENT_H
#define LP_BOOTSTRAP_RENDEZVOUS_CLIENT_H

#include "bootstrap/rendezvous/dialer.h"

/* One rank's part in the all-gather. */
struct lp_gathering {
    int rank, size;
    struct lp_bytes mine;
    void *all;
};

struct lp_client {
    struct lp_gathering gathering;
    struct lp_dialer dialer;
    int fd; /* to the server, or -1 */
    struct lp_rendezvous_writer writer;
    struct lp_rendezvous_reader reader;
    struct lp_rendezvous_header waiting; /* the latest on this connection; else its kind is 0 */
    double lost_at;                      /* in running time, of a server that had taken it; or 0 */
    bool has_reached_itself;
};

void lp_client_init(struct lp_client *client, const struct lp_endpoint *endpoint,
                    const struct lp_key *key, struct lp_gathering gathering);
void lp_client_close(struct lp_client *client);

/* LPCOLL_PENDING until it has filled `all`, which on rank 0 is never. Call it when an armed event
 * has come, and every 0.1 s; more often while it has no connection. */
lpcoll_result lp_client_advance(struct lp_client *client);

/* As lp_dialer_arm. */
size_t lp_client_arm(const struct lp_client *client, struct pollfd *events);

/* Writes whom it waits for, and returns the lowest of those ranks. */
int lp_client_describe_awaited(const struct lp_client *client, char *text, size_t bytes);

/* Tells the server of this thread's latest error, if it can do so at once. */
void lp_client_give_up(struct lp_client *client);

#endif
