/* A transport moves frames between two ranks, whole and in order. It knows no numbers.
 *
 * One thread at a time uses a transport, and no function blocks. A function that cannot go on yet
 * returns LPCOLL_PENDING. One that fails records an error: LPCOLL_ERROR_PEER with the peer's rank
 * if the link broke. A transport need not notice a dead peer; the control links do.
 *
 * The engine holds at most one acquired and one received frame. All ranks send and receive in one
 * global order, so a pool that all peers share cannot deadlock as long as the awaited peer, the one
 * last named to receive(), can always deliver one frame.
 *
 * A rail is one path between hosts: a card's port, or an interface. An open transport serves one
 * rail, and shares nothing with another, so a pair with several rails opens one for each. */
#ifndef LP_TRANSPORT_TRANSPORT_H
#define LP_TRANSPORT_TRANSPORT_H

#include <poll.h>
#include <stdbool.h>
#include <stdio.h>

#include "lpcoll.h"
#include "transport/iovec.h"

enum {
    LP_FRAME_MAX_BYTES = 133 * 1024,
    LP_OFFER_BYTES = 248,
    LP_MOST_SEND_EVENTS = 4,
    LP_TRANSPORT_NAME_BYTES = 16,
};

struct lp_transport_config {
    int rank;
    int size;
    const int *host_of; /* each rank's host, numbered from 0; valid until close() */
    int rail;           /* from 0, the best; rails beyond a host's paths share them */
};

/* What one end of a pair tells the other, over a link that only the job can read. */
struct lp_offer {
    _Alignas(8) unsigned char bytes[LP_OFFER_BYTES];
};

/* The TCP connection over which a pair negotiates; each rail has its own. */
struct lp_pair_socket {
    int fd;          /* non-blocking; stays open until after close() */
    bool infiniband; /* this end is on an InfiniBand interface */
};

/* How a job that asks for a transport by name uses InfiniBand interfaces for its sockets. */
enum lp_fabric { LP_PREFER_INFINIBAND, LP_ONLY_INFINIBAND, LP_AVOID_INFINIBAND };

/* The first member of each transport's own state. */
struct lp_transport {
    const struct lp_transport_ops *ops;
};

struct lp_transport_ops {
    char name[LP_TRANSPORT_NAME_BYTES]; /* in lower case */
    bool needs_probe;                   /* both ends can connect and still not reach each other */
    enum lp_fabric fabric;

    /* Set-up. If open, offer or connect fails, the error says why and what to do about it, and the
     * pair tries the next transport. Both ends offer; once both have, both connect; frames flow
     * once both have connected. */
    lpcoll_result (*open)(const struct lp_transport_config *config, struct lp_transport **self);
    lpcoll_result (*offer)(struct lp_transport *self, int peer, const struct lp_pair_socket *socket,
                           struct lp_offer *mine);
    lpcoll_result (*connect)(struct lp_transport *self, int peer, const struct lp_offer *theirs);
    /* Optional. Undoes a successful offer, and any connect, of a pair that came to nothing. */
    void (*withdraw)(struct lp_transport *self, int peer);
    /* Frames for which progress() has reported success still reach their peers. */
    void (*close)(struct lp_transport *self);

    /* Lends a buffer of `capacity` bytes, aligned to 16, to be filled and committed at once.
     * Frames have 1 to LP_FRAME_MAX_BYTES bytes. */
    lpcoll_result (*acquire)(struct lp_transport *self, int peer, size_t capacity, void **frame);
    lpcoll_result (*commit)(struct lp_transport *self, int peer, size_t bytes);
    /* Optional. The same for a frame with an iovec, whose sources it is done with when it returns.
     */
    lpcoll_result (*commit_iovec)(struct lp_transport *self, int peer, size_t bytes,
                                  const struct lp_iovec *iovec);

    /* Lends the next frame from `peer`, aligned to 16, until release(). */
    lpcoll_result (*receive)(struct lp_transport *self, int peer, const void **frame,
                             size_t *bytes);
    lpcoll_result (*release)(struct lp_transport *self, int peer);

    /* Does background work; called whenever the engine cannot go on, and at the end of a call.
     * Succeeds once every peer is drained. */
    lpcoll_result (*progress)(struct lp_transport *self);
    /* Whether every frame committed to `peer` will arrive with no further call on this rank. */
    bool (*is_drained)(struct lp_transport *self, int peer);

    /* What to sleep on. The engine arms, tries everything once more, sleeps in poll() and disarms.
     * This fills one event, after which receive(peer) may succeed. */
    lpcoll_result (*arm_receive)(struct lp_transport *self, int peer, struct pollfd *event);
    /* Appends up to LP_MOST_SEND_EVENTS, after which acquire() or progress() may get further. */
    lpcoll_result (*arm_send)(struct lp_transport *self, struct pollfd *events, size_t *count);
    void (*disarm)(struct lp_transport *self); /* optional */

    /* Optional. Lines for a person: this host's devices and limits, and what to do about any that
     * are missing. Needs no open transport. */
    void (*describe)(FILE *report);
};

#endif
