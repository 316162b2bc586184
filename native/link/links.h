/* A rank's links: for each peer, the transport that carries their frames. All frames pass through
 * here, so nothing above knows the transports.
 *
 * A pair connects when it is first wanted. Nothing here blocks, so no pair holds up another, and
 * others may have frames under way meanwhile. Collectives have one set of links, and p2p another.
 */
#ifndef LP_LINK_LINKS_H
#define LP_LINK_LINKS_H

#include "base/error.h"
#include "link/negotiation.h"

enum lp_link_state {
    LP_LINK_UNUSED,
    LP_LINK_WANTED, /* it waits for its socket */
    LP_LINK_NEGOTIATING,
    LP_LINK_READY,
    LP_LINK_GONE, /* the peer has left or the link has broken, and no more frames come */
};

struct lp_link {
    struct lp_transport *transport; /* its one rail's, or a stripe; NULL until it is ready */
    unsigned kind;                  /* one bit, for lp_transport_names */
    enum lp_link_state state;
    int fd;                             /* the pair's socket, once it negotiates; the monitor's */
    struct lp_negotiation *negotiation; /* or NULL */
    struct lp_link_notes notes;
    struct lp_rail *rails;
    int rail_count;
    int host_paths; /* as good as its rails, at this end */
    size_t held;    /* for the one who receives: how many frames it has put aside */
};

struct lp_links {
    int size;
    struct lp_link *to; /* by peer */
    struct lp_transport_set transports;

    const struct lp_peers *peers;
    struct lp_monitor *monitor;
    enum lp_channel channel;
    int negotiations;
    bool are_read;
};

/* The pointers must outlive the links. Close them even after a failure. */
lpcoll_result lp_links_init(struct lp_links *links, const struct lp_peers *peers,
                            const int *host_of, struct lp_monitor *monitor,
                            enum lp_channel channel);
void lp_links_close(struct lp_links *links);

/* Starts connecting, unless the pair has. On the data channel, both ends must ask. */
lpcoll_result lp_links_want(struct lp_links *links, int peer);

/* Takes a link that is not ready one step on, if it can, and then sets *progressed. */
lpcoll_result lp_links_advance(struct lp_links *links, int peer, bool *progressed);

/* The error for a link that was gone before it was ready. */
lpcoll_result lp_links_fail_negotiation(const struct lp_links *links, int peer);

/* Appends what the negotiations wait for, at most two events each. While there is any, sleep for at
 * most LP_INTERRUPT_SECONDS. */
lpcoll_result lp_links_arm(struct lp_links *links, struct pollfd *events, size_t *count);

enum { LP_RAILS_TEXT_BYTES = LP_MOST_RAILS * (2 * sizeof(struct lp_path){0}.name + 8) };

/* Such as "mlx5_0:1 to mlx5_0:1, mlx5_1:1 to mlx5_2:1". Empty for a pair's one socket, and for
 * shared memory. */
void lp_link_describe_rails(const struct lp_link *link, char text[LP_RAILS_TEXT_BYTES]);

/* What the ready links to other hosts can carry. */
struct lp_capacity {
    bool has_links;
    /* Of the fastest link, over all its rails; 0 if none is known. Ranks that share a path have a
     * share of it. */
    double bits_per_second;
    bool on_sockets; /* that link is */
    int numa_node;   /* that of all paths in use, if they have one; or LP_NO_NUMA_NODE */
};

struct lp_capacity lp_links_capacity(const struct lp_links *links);

/* ---- Frames, as in transport.h. The peer's link must be ready. ---- */

static inline lpcoll_result lp_link_acquire(struct lp_links *links, int peer, size_t capacity,
                                            void **frame)
{
    struct lp_transport *transport = links->to[peer].transport;
    return transport->ops->acquire(transport, peer, capacity, frame);
}

/* `iovec` may be NULL. */
static inline lpcoll_result lp_link_commit(struct lp_links *links, int peer, size_t bytes,
                                           const struct lp_iovec *iovec)
{
    struct lp_transport *transport = links->to[peer].transport;
    if (iovec && iovec->count > 0) {
        if (transport->ops->commit_iovec)
            return transport->ops->commit_iovec(transport, peer, bytes, iovec);
        lp_iovec_gather(iovec, NULL);
    }
    return transport->ops->commit(transport, peer, bytes);
}

static inline bool lp_link_reads_ahead(const struct lp_links *links, int peer)
{
    return links->to[peer].transport->ops->taken_ahead != NULL;
}

static inline lpcoll_result lp_link_taken_ahead(struct lp_links *links, int peer, size_t *bytes)
{
    struct lp_transport *transport = links->to[peer].transport;
    *bytes = 0;
    return lp_link_reads_ahead(links, peer) ? transport->ops->taken_ahead(transport, peer, bytes)
                                            : LPCOLL_SUCCESS;
}

static inline lpcoll_result lp_link_receive(struct lp_links *links, int peer, size_t held,
                                            const void **frame, size_t *bytes)
{
    struct lp_transport *transport = links->to[peer].transport;
    return transport->ops->receive(transport, peer, held, frame, bytes);
}

static inline lpcoll_result lp_link_peek(struct lp_links *links, int peer, const void **head,
                                         size_t *bytes)
{
    struct lp_transport *transport = links->to[peer].transport;
    if (transport->ops->peek)
        return transport->ops->peek(transport, peer, head, bytes);
    return transport->ops->receive(transport, peer, 0, head, bytes);
}

static inline lpcoll_result lp_link_receive_into(struct lp_links *links, int peer,
                                                 struct lp_scatter *scatter, const void **frame)
{
    struct lp_transport *transport = links->to[peer].transport;
    if (transport->ops->receive_into)
        return transport->ops->receive_into(transport, peer, scatter, frame);
    size_t bytes = 0;
    LP_TRY(transport->ops->receive(transport, peer, 0, frame, &bytes));
    lp_scatter_copy(scatter, *frame, 0, bytes);
    scatter->ahead = 0;
    return LPCOLL_SUCCESS;
}

static inline lpcoll_result lp_link_release(struct lp_links *links, int peer)
{
    struct lp_transport *transport = links->to[peer].transport;
    return transport->ops->release(transport, peer);
}

static inline bool lp_link_can_defer(const struct lp_links *links, int peer)
{
    return links->to[peer].transport->ops->defer != NULL;
}

static inline void lp_link_defer(struct lp_links *links, int peer, size_t bytes,
                                 struct lp_iovec *iovec)
{
    struct lp_transport *transport = links->to[peer].transport;
    transport->ops->defer(transport, peer, bytes, iovec);
}

static inline void lp_link_commit_deferred(struct lp_links *links, int peer)
{
    struct lp_transport *transport = links->to[peer].transport;
    transport->ops->commit_deferred(transport, peer);
}

/* Transports that can send from pinned memory. All zero at first. */
struct lp_pinners {
    int count;
    struct lp_transport *at[LP_MOST_OPEN_TRANSPORTS];
};

/* Adds those of the peer's rails. False if it has none. */
bool lp_link_add_pinners(const struct lp_links *links, int peer, struct lp_pinners *pinners);

/* The traffic is that of all of them. */
void lp_pinners_pin(const struct lp_pinners *pinners, const void *memory, size_t bytes,
                    size_t traffic);
void lp_links_unpin(struct lp_links *links);

static inline bool lp_link_is_reading(struct lp_links *links, int peer, const void *memory,
                                      size_t bytes)
{
    struct lp_transport *transport = links->to[peer].transport;
    return transport->ops->is_reading && transport->ops->is_reading(transport, peer, memory, bytes);
}

/* Does the background work of all links. Succeeds once all of them are drained. */
lpcoll_result lp_links_progress(struct lp_links *links);

/* Whether a peer has yet to read this rank's memory, as of the latest lp_links_progress(). */
static inline bool lp_links_are_read(const struct lp_links *links)
{
    return links->are_read;
}

/* Whether every frame committed to `peer` will arrive with no further call on this rank. It only
 * looks, so call lp_links_progress() first. */
static inline bool lp_link_is_drained(const struct lp_links *links, int peer)
{
    struct lp_transport *transport = links->to[peer].transport;
    return transport->ops->is_drained(transport, peer);
}

/* All zero if the transport cannot tell. */
static inline struct lp_delivery lp_link_delivery(const struct lp_links *links, int peer)
{
    struct lp_transport *transport = links->to[peer].transport;
    return transport->ops->delivery ? transport->ops->delivery(transport, peer)
                                    : (struct lp_delivery){0};
}

/* The string is static. */
static inline const char *lp_link_transport_name(const struct lp_links *links, int peer)
{
    return lp_transport_names(links->to[peer].kind);
}

/* ---- Sleeping: arm, try everything once more, sleep in poll(), and disarm ---- */

/* The one event after which lp_link_receive() may succeed. */
static inline lpcoll_result lp_link_arm(struct lp_links *links, int peer, struct pollfd *event)
{
    struct lp_transport *transport = links->to[peer].transport;
    return transport->ops->arm_receive(transport, peer, event);
}

enum { LP_LINKS_MOST_SENDING_EVENTS = LP_MOST_OPEN_TRANSPORTS * LP_MOST_SEND_EVENTS };

/* Appends the events after which lp_link_acquire() or lp_links_progress() may get further. */
lpcoll_result lp_links_arm_sending(struct lp_links *links, struct pollfd *events, size_t *count);

void lp_links_disarm(struct lp_links *links);

#endif
