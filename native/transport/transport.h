/* A transport moves frames between two ranks, whole and in order. It knows no numbers.
 *
 * One thread at a time uses a transport, and no function blocks. A function that cannot go on yet
 * returns LPCOLL_PENDING. One that fails records an error: LPCOLL_ERROR_PEER with the peer's rank
 * if the link broke. A transport need not notice a dead peer; the control links do.
 *
 * To go on, the engine needs at most one acquired and one received frame: any others that it holds,
 * it gives back whatever its peers do. All ranks send and receive in one
 * global order, so a pool that all peers share cannot deadlock as long as the awaited peer, the one
 * last named to receive(), can always deliver one frame.
 *
 * Sends and receives have no such order, and ask for independent peers. A peer that finds the
 * shared buffers taken, and holds none of them, then gets an overflow buffer for one frame. So
 * however many peers have stopped, frames move to and from the others, as long as there is memory.
 *
 * A path is a way out of a host: a card's port, or an interface. A rail joins a path at each end of
 * a pair. An open transport serves one path, and shares nothing with another, so a pair with
 * several rails uses one for each. */
#ifndef LP_TRANSPORT_TRANSPORT_H
#define LP_TRANSPORT_TRANSPORT_H

#include <poll.h>
#include <stdbool.h>
#include <stdio.h>

#include "base/socket.h"
#include "lpcoll.h"
#include "transport/iovec.h"

enum {
    LP_FRAME_MAX_BYTES = 133 * 1024,
    LP_FRAME_HEAD_BYTES = 64,
    LP_OFFER_BYTES = 248,
    LP_MOST_SEND_EVENTS = 4,
    LP_TRANSPORT_NAME_BYTES = 16,
    LP_MOST_RAILS = 16,
    LP_MOST_OPEN_FRAMES = 256, /* that are lent at once, and as many that are deferred */
    LP_NO_NUMA_NODE = -1,
};

/* Plain data that ranks exchange. */
struct lp_path {
    char name[32];     /* for a person, such as "mlx5_0:1" or "eth0" */
    uint32_t fabric;   /* paths that differ in this hash cannot reach each other */
    uint32_t subnet;   /* those that agree in this one probably can */
    uint32_t slot;     /* the same for card i of hosts that are built alike */
    uint32_t megabits; /* a second; 0 if unknown */
    int16_t numa_node; /* or LP_NO_NUMA_NODE */
    bool spare;        /* worse than the host's best: "auto" takes it only if none of those works */
    uint8_t address;   /* of an interface: its place among the rank's addresses */
};

/* In an order that is the same on every rank of a host, and on hosts that are built alike. The
 * spare ones come last. */
struct lp_paths {
    int32_t count;
    struct lp_path at[LP_MOST_RAILS];
};

/* Whether a peer on this host reads large frames straight from this process's memory. */
enum lp_cma { LP_CMA_WHERE_FASTER, LP_CMA_NEVER, LP_CMA_WHERE_ALLOWED };

struct lp_transport_config {
    int rank;
    int size;
    const int *host_of; /* each rank's host, numbered from 0; valid until close() */
    int rail;           /* the path's place in list_paths(), modulo their number */
    int rails;          /* how many may be open at once and share the rank's limits; 0 means 1 */
    double round_trip;  /* between hosts, in seconds, as declared or assumed */
    bool independent_peers; /* the same at both ends of a pair */
    enum lp_cma cma;
};

/* What one end of a pair tells the other, over a link that only the job can read. */
struct lp_offer {
    _Alignas(8) unsigned char bytes[LP_OFFER_BYTES];
};

/* The TCP connection over which a pair negotiates, or a further one for a rail that sends on it. */
struct lp_pair_socket {
    int fd;          /* non-blocking; stays open until after close() */
    bool infiniband; /* this end is on an InfiniBand interface */
    bool same_stack; /* both ends are in one network namespace */
};

/* How a job that asks for a transport by name uses InfiniBand interfaces for its sockets. */
enum lp_fabric { LP_PREFER_INFINIBAND, LP_ONLY_INFINIBAND, LP_AVOID_INFINIBAND };

/* The first member of each transport's own state. */
struct lp_transport {
    const struct lp_transport_ops *ops;
    bool abandoned; /* set before close() if the communicator has failed: it then waits briefly */
};

struct lp_transport_ops {
    char name[LP_TRANSPORT_NAME_BYTES]; /* in lower case */
    bool needs_probe;                   /* both ends can connect and still not reach each other */
    bool sends_on_socket; /* so its paths are interfaces, and each rail has a socket */
    bool bypasses_tls;    /* its frames cross the network, and not on a socket */
    enum lp_fabric fabric;

    /* Optional. The host's paths, at least one, for a transport that does not send on sockets. It
     * fails as open() would where there is none. */
    lpcoll_result (*list_paths)(struct lp_paths *paths);
    /* Optional. Whether this host has hardware for it that is up, usable or not. A pair that does
     * without the transport is then worth a warning. */
    bool (*has_hardware)(void);
    /* Optional. How many paths, at least one, a rank of `size` can open without using up a limit
     * that its other communicators need too. */
    int (*most_rails)(int size);

    /* Set-up. If open, offer or connect fails, the error says why and what to do about it, and the
     * pair tries the next transport. Both ends offer; once both have, both connect; frames flow
     * once both have connected. After a fault that may pass, connect returns LPCOLL_PENDING with
     * the error recorded, and is called again for as long as the pair can wait. */
    lpcoll_result (*open)(const struct lp_transport_config *config, struct lp_transport **self);
    lpcoll_result (*offer)(struct lp_transport *self, int peer, const struct lp_pair_socket *socket,
                           struct lp_offer *mine);
    lpcoll_result (*connect)(struct lp_transport *self, int peer, const struct lp_offer *theirs);
    /* Optional. For a pending connect that awaits the peer's: what ends the pause before the next
     * call. The descriptor may be -1. */
    struct pollfd (*arm_connect)(struct lp_transport *self, int peer);
    /* Optional. Undoes a successful offer, and any connect, of a pair that came to nothing. */
    void (*withdraw)(struct lp_transport *self, int peer);
    /* Frames for which progress() has reported success still reach their peers. */
    void (*close)(struct lp_transport *self);

    /* Lends a buffer of `capacity` bytes, aligned to 16, to be filled and committed at once.
     * Frames have 1 to LP_FRAME_MAX_BYTES bytes. */
    lpcoll_result (*acquire)(struct lp_transport *self, int peer, size_t capacity, void **frame);
    lpcoll_result (*commit)(struct lp_transport *self, int peer, size_t bytes);
    /* Optional. The same for a frame with an iovec. It is done with the sources when it returns,
     * unless they are pinned or the iovec has `transfer_bytes`. */
    lpcoll_result (*commit_iovec)(struct lp_transport *self, int peer, size_t bytes,
                                  const struct lp_iovec *iovec);
    /* Optional. Follows a commit with iovec->ahead, before any other frame to that peer. Tells
     * whether the peer has taken those bytes, which are then not to be sent: all or 0. */
    lpcoll_result (*taken_ahead)(struct lp_transport *self, int peer, size_t *bytes);

    /* Optional, both or neither. The first is commit_iovec() for a frame whose parts other threads
     * are still to copy, and removes from `iovec` those that need no copy. The second lets the
     * oldest such frame for `peer` go. Meanwhile frames to that peer may only be deferred. */
    void (*defer)(struct lp_transport *self, int peer, size_t bytes, struct lp_iovec *iovec);
    void (*commit_deferred)(struct lp_transport *self, int peer);

    /* Optional, both or neither. The first names memory from which about `traffic` bytes will be
     * sent. The transport may then read sources in it after their commit, in place of a copy: leave
     * them unchanged while is_reading(), which ends before the peer is drained. */
    void (*pin)(struct lp_transport *self, const void *memory, size_t bytes, size_t traffic);
    bool (*is_reading)(struct lp_transport *self, int peer, const void *memory, size_t bytes);
    /* For a transport that reads sources after their commit: ends that. A link that was still
     * reading is broken. */
    void (*unpin)(struct lp_transport *self);

    /* Lends the frame from `peer` that follows the oldest `held` of those that are lent already,
     * aligned to 16. So other threads can work on several at once. release() takes the oldest. */
    lpcoll_result (*receive)(struct lp_transport *self, int peer, size_t held, const void **frame,
                             size_t *bytes);
    lpcoll_result (*release)(struct lp_transport *self, int peer);

    /* Optional, both or neither, and only while no frame from `peer` is held. The first shows the
     * next frame's size, and its first LP_FRAME_HEAD_BYTES as far as they are no part of an iovec.
     * Either receive() or the second follows, which puts the parts in their targets and lends the
     * rest. While that is pending it may fill some of them: call it again with the same. In the
     * end, scatter->ahead is what it has taken of the iovec's. */
    lpcoll_result (*peek)(struct lp_transport *self, int peer, const void **head, size_t *bytes);
    lpcoll_result (*receive_into)(struct lp_transport *self, int peer, struct lp_scatter *scatter,
                                  const void **frame);

    /* Does background work; called whenever the engine cannot go on, and at the end of a call.
     * Succeeds once every peer is drained. */
    lpcoll_result (*progress)(struct lp_transport *self);
    /* Whether every frame committed to `peer` will arrive with no further call on this rank. */
    bool (*is_drained)(struct lp_transport *self, int peer);

    /* Optional, for measuring the link. It only looks. */
    struct lp_delivery (*delivery)(struct lp_transport *self, int peer);

    /* What to sleep on. The engine arms, tries everything once more, sleeps in poll() and disarms.
     * This fills one event, after which receive(peer) may succeed. */
    lpcoll_result (*arm_receive)(struct lp_transport *self, int peer, struct pollfd *event);
    /* Appends up to LP_MOST_SEND_EVENTS, after which acquire() or progress() may get further. With
     * independent peers, there may be one more for each of them. */
    lpcoll_result (*arm_send)(struct lp_transport *self, struct pollfd *events, size_t *count);
    void (*disarm)(struct lp_transport *self); /* optional */

    /* Optional. Lines for a person: this host's devices and limits, and what to do about any that
     * are missing. Needs no open transport. */
    void (*describe)(FILE *report);
};

#endif
