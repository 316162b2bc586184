/* What travels on the control links. Every message has the same size. */
#ifndef LP_CONTROL_MESSAGES_H
#define LP_CONTROL_MESSAGES_H

#include <stdbool.h>

#include "base/error.h"
#include "control/recorder.h"
#include "control/report.h"

/* In the order in which they are sent, where several are due. */
enum lp_control_kind {
    LP_FAILURE = 1,
    LP_LOSS,
    LP_DEPARTURE,
    LP_ABSENCES,
    LP_PING,
    LP_ACK,
    LP_DIAL_REQUEST,
    LP_SURVEY,
    LP_REPORT,
    LP_CLOCK_QUESTION,
    LP_CLOCK_ANSWER,
    LP_EPOCHS, /* of the first page; those of the others follow */
};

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
    struct lp_position position; /* unless it is silent */
};

struct lp_status {
    struct lp_signature signature; /* of the latest call that the rank has entered */
    struct lp_position position;
    struct lp_suspect suspect;
};

struct lp_rank_set {
    uint8_t bits[LPCOLL_MAX_RANKS / 8];
};

static inline bool lp_rank_set_has(const struct lp_rank_set *set, int rank)
{
    return set->bits[rank / 8] >> rank % 8 & 1;
}

static inline void lp_rank_set_add(struct lp_rank_set *set, int rank)
{
    set->bits[rank / 8] |= (uint8_t)(1U << rank % 8);
}

struct lp_absences {
    struct lp_rank_set gone;   /* for certain: closed, or died */
    struct lp_rank_set closed; /* those of them that are known to have left in good order */
};

enum { LP_PAGE_RANKS = 512 };

/* See reachability.h. */
struct lp_epochs {
    uint16_t of[LP_PAGE_RANKS];
};

/* Rank `from` dials in vain, and asks rank `to` to dial it. */
struct lp_dial_request {
    int32_t from, to;
    int32_t channel;
    int32_t hops;
};

/* See clock_sync.h. */
struct lp_clock_reading {
    double asked_at;          /* by the asker's clock */
    double time, uncertainty; /* rank 0's, as the answerer knows it */
};

struct lp_control_message {
    uint32_t kind;
    union {
        struct lp_status status;
        struct lp_notice notice;
        struct lp_absences absences;
        struct lp_epochs epochs;
        struct lp_dial_request dial_request;
        uint64_t surveyed_call;
        struct lp_report report;
        struct lp_clock_reading clock;
    };
};

#endif
