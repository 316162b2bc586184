/* A rank to which this one keeps a control link, and the messages on that link. Nothing here
 * blocks. */
#ifndef LP_CONTROL_NEIGHBOUR_H
#define LP_CONTROL_NEIGHBOUR_H

#include <sys/queue.h>

#include "control/messages.h"

/* What the end of a connection shows. */
enum lp_link_end {
    LP_NEVER_CONNECTED,
    LP_CLOSED_BY_PEER, /* all that the neighbour sent has come, and no goodbye was among it */
    LP_RESET,          /* as by a process that ends with a message unread, or by a box on the way */
    /* Its goodbye may have been lost. A kernel drops what a closed socket has yet to deliver as
     * soon as data comes for it, which after an outage may be first. */
    LP_END_UNCLEAR,
};

/* liveness.c's part. */
struct lp_link_watch {
    struct lp_dial *dial; /* or NULL */
    double down_since;    /* in running time; 0 if it is not */
    bool may_be_lost;     /* only just after that */
    bool has_verdict;
    double next_request;
    int probe_seconds;
    uint32_t packets;
    int silent_seconds;
    bool warned;
};

/* gossip.c's part. */
struct lp_link_gossip {
    unsigned due;            /* a bit for each kind of message */
    int unanswered;          /* rounds since the open ping was sent */
    uint64_t pinged_in;      /* the call in which that was */
    struct lp_status status; /* from its latest ack */
};

struct lp_neighbour {
    TAILQ_ENTRY(lp_neighbour) link;
    int rank;
    int fd;               /* -1 while the link is down */
    uint32_t serial;      /* of its latest connection; 0 before the first */
    enum lp_link_end end; /* of that connection */
    int cause;            /* its errno, or 0 */
    bool in_use;          /* the neighbour is known to use that connection too */
    struct lp_link_watch watch;
    struct lp_link_gossip gossip;

    struct lp_control_message incoming, outgoing;
    size_t received_bytes, unsent_bytes;
};

TAILQ_HEAD(lp_neighbours, lp_neighbour);

/* Takes ownership of `fd`, in place of any earlier connection. */
void lp_neighbour_attach(struct lp_neighbour *neighbour, int fd, uint32_t serial);

/* True if the link is up, and the socket has taken all earlier messages. */
bool lp_neighbour_flush(struct lp_neighbour *neighbour);

/* Once a flush has succeeded. */
void lp_neighbour_send(struct lp_neighbour *neighbour, enum lp_control_kind kind, const void *body,
                       size_t bytes);

/* The next message, or NULL. The link may be down afterwards. */
struct lp_control_message *lp_neighbour_receive(struct lp_neighbour *neighbour);

#endif
