/* The protocol on the control links.
 *
 * Rank r is linked to r +- 1, 2, 4, ..., so a notice reaches everyone within a few hops, and still
 * does with several ranks gone. Links are silent while all is well. A rank that has waited pings
 * its neighbours, to learn which call they are in: if any two ranks differ, some two neighbours do.
 *
 * Nothing here blocks or locks; the monitor serializes access. */
#ifndef LP_CONTROL_GOSSIP_H
#define LP_CONTROL_GOSSIP_H

#include <stdbool.h>

#include "base/error.h"
#include "control/signature.h"

enum { LP_MAX_NEIGHBOURS = 24, LP_CALLS_REMEMBERED = 64 };

/* Why the communicator has ended, or is about to. */
struct lp_notice {
    struct lp_error error; /* LPCOLL_SUCCESS while there is none */
    uint64_t from_call;    /* earlier calls may still finish */
    /* In a mismatch, ranks that side with error.rank blame `other_rank` instead. */
    uint64_t blamed_hash;
    int32_t other_rank;
};

static inline bool lp_notice_is_set(const struct lp_notice *notice)
{
    return notice->error.code != LPCOLL_SUCCESS;
}

static inline bool lp_notice_ends_call(const struct lp_notice *notice, uint64_t call)
{
    return lp_notice_is_set(notice) && notice->from_call <= call;
}

/* The rank that seems to hold everyone up. */
struct lp_suspect {
    int32_t rank;   /* or LP_NO_RANK */
    uint8_t silent; /* it does not answer; otherwise it has not made the call */
    uint8_t hops;   /* how far the suspicion has come; the limit on it ends a stale one */
};

struct lp_status {
    struct lp_signature signature; /* of the latest call that the rank has entered */
    struct lp_suspect suspect;
};

struct lp_gossip_message {
    uint32_t kind;
    union {
        struct lp_status status;
        struct lp_notice notice;
    };
};

struct lp_neighbour {
    int fd; /* -1 once closed */
    int rank;
    bool left;               /* in good order, so the end of the link is no loss */
    int unanswered;          /* rounds since the open ping was sent */
    uint64_t pinged_in;      /* the call in which that was */
    struct lp_status status; /* from its latest ack */
    struct lp_gossip_message incoming;
    size_t incoming_bytes;
};

struct lp_gossip {
    int rank;
    int size;
    struct lp_neighbour neighbours[LP_MAX_NEIGHBOURS];
    int neighbour_count;

    uint64_t call; /* the latest that this rank has entered */
    struct lp_signature history[LP_CALLS_REMEMBERED];
    struct lp_suspect suspect;

    /* Of each of these two, the one that ends the earliest call. */
    struct lp_notice failure;
    struct lp_notice departure; /* a rank closed in good order */
    /* A rank that vanished. That is no failure yet: it may have finished its last call and exited
     * without closing, with its frames still on their way. */
    struct lp_notice loss;
};

/* How many ranks each rank dials, and is dialled by: those at distances 1, 2, 4, ... */
int lp_gossip_degree(int size);

void lp_gossip_init(struct lp_gossip *gossip, int rank, int size);
void lp_gossip_add_neighbour(struct lp_gossip *gossip, int rank, int fd);
void lp_gossip_read(struct lp_gossip *gossip, struct lp_neighbour *neighbour);

/* A rank other than `excused` whose control link is not up yet, or LP_NO_RANK. */
int lp_gossip_missing_neighbour(const struct lp_gossip *gossip, int excused);

void lp_gossip_enter(struct lp_gossip *gossip, const struct lp_signature *signature);

/* One round of pings; updates the suspect from the acks so far. */
void lp_gossip_ping(struct lp_gossip *gossip);

/* These spread a notice, unless one that ends as early a call is known. */
void lp_gossip_report_failure(struct lp_gossip *gossip, const struct lp_notice *failure);
void lp_gossip_report_loss(struct lp_gossip *gossip, const struct lp_error *error);

/* The notice's error as this rank should raise it. */
struct lp_error lp_gossip_error(const struct lp_gossip *gossip, const struct lp_notice *notice);

/* Whether every other rank is known to have left; in a large job, only neighbours are. */
bool lp_gossip_is_alone(const struct lp_gossip *gossip);

/* Announces that this rank will not make `next_call`, and closes the links. */
void lp_gossip_leave(struct lp_gossip *gossip, uint64_t next_call);

#endif
