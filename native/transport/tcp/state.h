/* What the TCP transport keeps.
 *
 * The kernel's socket buffers are the credits. A frame stays here only while it is part of the way
 * into or out of a socket, so a few packets serve any number of peers. A peer holds at most one in
 * each direction, and with independent peers every one of them may. A frame that has come whole
 * takes its packet along, until it is released. */
#ifndef LP_TRANSPORT_TCP_STATE_H
#define LP_TRANSPORT_TCP_STATE_H

#include <sys/queue.h>

#include "transport/tcp/batch.h"
#include "transport/transport.h"

enum {
    POOL_PACKETS = LP_MOST_SEND_EVENTS, /* in each direction */
    /* A read takes this much past the frame's end, which saves a system call for the next frame's
     * length, and brings small frames in whole. */
    READ_AHEAD_BYTES = 1024,
};

struct packet {
    STAILQ_ENTRY(packet) link;
    _Alignas(16) uint64_t frame_bytes; /* from here on, it travels */
    _Alignas(16) unsigned char frame[LP_FRAME_MAX_BYTES];
};

STAILQ_HEAD(packets, packet);

enum { PREFIX_BYTES = offsetof(struct packet, frame) - offsetof(struct packet, frame_bytes) };

/* A packet on its way into or out of a socket. */
struct transfer {
    LIST_ENTRY(transfer) link;
    int peer;
    size_t moved;
    struct packet *packet;  /* NULL between frames */
    struct lp_batch *batch; /* outgoing frames that come before the packet; or NULL */
};

/* Those that are under way in one direction. */
struct transfers {
    LIST_HEAD(, transfer) list;
    int count;
};

struct connection {
    int fd;
    struct transfer out, in;
    bool takes_batches;
    bool is_cut_off;     /* frames are missing, so no later one may follow */
    struct packets lent; /* oldest first */
    bool is_much_due;    /* after the latest frame that came */
    double pause_until;  /* before the next read; or 0 */
    size_t placed;       /* receive_into() has dealt with so many bytes of the latest frame */
    size_t ahead_bytes;
    unsigned char ahead[READ_AHEAD_BYTES];
};

struct tcp {
    struct lp_transport base;
    int rank;
    int size;
    bool independent_peers;
    struct connection *connections; /* by peer */
    struct transfers out, in;
    struct packet *next_out; /* what acquire() lends: the last one sent, in cache; or NULL */
    struct packets spare;    /* the one that was released last, and is in cache, first */
    int spare_count;
};

static inline struct tcp *tcp_of(struct lp_transport *self)
{
    return (struct tcp *)self;
}

static inline size_t remaining(const struct transfer *transfer)
{
    return PREFIX_BYTES + transfer->packet->frame_bytes - transfer->moved;
}

static inline unsigned char *position(struct transfer *transfer)
{
    return (unsigned char *)&transfer->packet->frame_bytes + transfer->moved;
}

/* For a send or receive that returned `moved`, zero or less. */
lpcoll_result lp_tcp_stalled_or_broken(const struct tcp *tcp, int peer, ssize_t moved);
lpcoll_result lp_tcp_take_packet(struct tcp *tcp, struct packet **packet);
void lp_tcp_return_packet(struct tcp *tcp, struct packet *packet);
bool lp_tcp_has_room(const struct tcp *tcp, const struct transfers *transfers);
void lp_tcp_list_transfer(struct transfers *transfers, struct transfer *transfer);
void lp_tcp_begin_transfer(struct transfers *transfers, struct transfer *transfer,
                           struct packet *packet);
struct packet *lp_tcp_end_transfer(struct transfers *transfers, struct transfer *transfer);
void lp_tcp_end_batch(struct tcp *tcp, struct transfer *out);

#endif
