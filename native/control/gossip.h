/* The protocol on the control links.
 *
 * Rank r is linked to r +- 1, 2, 4, ..., so a notice reaches everyone within a few hops, and still
 * does with several ranks gone. While all is well, links carry only surveys and the
 * time. A rank that has waited pings its neighbours, to learn which call they are in: if any two
 * ranks differ, some two neighbours do. What a rank knows only grows, and a new connection starts
 * with all of it, so nothing is lost with an old one.
 *
 * Nothing here blocks or locks; the monitor serializes access. */
#ifndef LP_CONTROL_GOSSIP_H
#define LP_CONTROL_GOSSIP_H

#include "control/clock_sync.h"
#include "control/reachability.h"
#include "control/survey.h"

struct lp_gossip_listener {
    void (*dial_requested)(void *context, int peer, int channel);
    void *context;
};

struct lp_gossip {
    int rank;
    int size;
    struct lp_gossip_listener listener;
    struct lp_neighbours neighbours;

    struct lp_recorder recorder;
    struct lp_suspect suspect;
    struct lp_survey survey;
    struct lp_clock_sync clock;

    /* Of each of these two, the one that ends the earliest call. */
    struct lp_notice failure;
    struct lp_notice departure; /* a rank closed in good order */
    /* A rank that vanished. That is no failure yet: it may have finished its last call and exited
     * without closing, with its frames still on their way. */
    struct lp_notice loss;

    struct lp_absences absences;
    bool has_new_absences;
    struct lp_reachability reachability;
    unsigned requests_sent;
};

/* Free it even after a failure. */
lpcoll_result lp_gossip_init(struct lp_gossip *gossip, int rank, int size,
                             struct lp_gossip_listener listener);
void lp_gossip_free(struct lp_gossip *gossip);

/* For a link that has a new connection. */
void lp_gossip_greet(struct lp_gossip *gossip, struct lp_neighbour *neighbour);

/* Handles what has come, and sends what is due. */
void lp_gossip_serve(struct lp_gossip *gossip, struct lp_neighbour *neighbour);

/* Follows that, once all links are served. Lowers *seconds to when it must run again. */
void lp_gossip_serve_tree(struct lp_gossip *gossip, double *seconds);

void lp_gossip_enter(struct lp_gossip *gossip, const struct lp_signature *signature, double now);

/* One round of pings; updates the suspect from the acks so far. */
void lp_gossip_ping(struct lp_gossip *gossip);

/* These spread a notice, unless one that ends as early a call is known. */
void lp_gossip_report_failure(struct lp_gossip *gossip, const struct lp_notice *failure);
void lp_gossip_report_loss(struct lp_gossip *gossip, const struct lp_error *error);

/* The notice's error as this rank should raise it. */
struct lp_error lp_gossip_error(const struct lp_gossip *gossip, const struct lp_notice *notice);

/* New absences and verdicts spread only on demand, so that many of them share a message. */
void lp_gossip_note_death(struct lp_gossip *gossip, int rank);
void lp_gossip_spread_changes(struct lp_gossip *gossip);

static inline bool lp_gossip_has_changes(const struct lp_gossip *gossip)
{
    return gossip->has_new_absences || gossip->reachability.changed;
}

/* For certain, or as it seems. */
static inline bool lp_gossip_is_gone(const struct lp_gossip *gossip, int rank)
{
    return lp_rank_set_has(&gossip->absences.gone, rank) ||
           lp_reachability_get(&gossip->reachability, rank) != LP_REACHABLE;
}

static inline bool lp_gossip_has_closed(const struct lp_gossip *gossip, int rank)
{
    return lp_rank_set_has(&gossip->absences.closed, rank);
}

/* The request may get lost, so repeat it. Each time it takes another way. */
void lp_gossip_request_dial(struct lp_gossip *gossip, int peer, int channel);

/* Announces that this rank will not make `next_call`. */
void lp_gossip_leave(struct lp_gossip *gossip, uint64_t next_call);

#endif
