/* Which ranks are still there after a failure. A rank probes by dialling every other: one that
 * accepts is alive, and one that dials in turn is taking part in the election (election.h).
 *
 * Nothing here blocks or locks; the monitor serializes access. */
#ifndef LP_CONTROL_MEMBERSHIP_H
#define LP_CONTROL_MEMBERSHIP_H

#include "bootstrap/connector.h"

enum lp_presence {
    LP_SILENT,  /* it has not accepted */
    LP_ALIVE,   /* it has accepted, but is not probing itself */
    LP_PRESENT, /* it is */
    LP_GONE,
};

struct lp_member {
    int dialled; /* the connection from this rank, or -1 */
    int accepted;
    bool unreachable;
};

struct lp_membership {
    int rank;
    int size;
    struct lp_member *members; /* by rank; for free() */
};

lpcoll_result lp_membership_init(struct lp_membership *membership, int rank, int size);
void lp_membership_close(struct lp_membership *membership);

lpcoll_result lp_membership_probe(struct lp_membership *membership, struct lp_connector *connector);

/* Takes ownership of `fd`. */
void lp_membership_add_socket(struct lp_membership *membership, int peer, int fd, bool dialled);

/* Hands over the connection that the higher rank of the pair dialled. */
int lp_membership_take_socket(struct lp_membership *membership, int peer);

enum lp_presence lp_membership_presence(const struct lp_membership *membership, int peer);

#endif
