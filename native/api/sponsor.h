/* A member's dealings with the newcomers that wait at its own port, during a grow. None of their
 * faults is an error here: a newcomer that does not answer is merely missing. */
#ifndef LP_API_SPONSOR_H
#define LP_API_SPONSOR_H

#include "bootstrap/join/port.h"
#include "control/wait.h"

struct lp_sponsor {
    const lpcoll_options *options;
    struct lp_monitor *monitor; /* of the members: their failure ends every wait */
    int rank;
    struct lp_newcomer *newcomers[LP_MOST_NEWCOMERS];
    int count;

    /* The first of those take part in the current attempt. */
    int placed;
    struct lp_place places[LP_MOST_NEWCOMERS];
    enum lp_join_kind answers[LP_MOST_NEWCOMERS]; /* to the latest message; 0 while one is owed */
};

/* Puts those whose links are open first, and returns their number. */
int lp_sponsor_count_waiting(struct lp_sponsor *sponsor);

/* Begins an attempt, with places from `first` on for so many. */
void lp_sponsor_place(struct lp_sponsor *sponsor, struct lp_place first, int count);

/* The next three fail only if they are interrupted. */

/* Writes the peer info of those that send it, by rank. */
lpcoll_result lp_sponsor_gather_info(struct lp_sponsor *sponsor, union lp_peer_info *info);
lpcoll_result lp_sponsor_share_info(struct lp_sponsor *sponsor, struct lp_bytes info,
                                    double seconds);
lpcoll_result lp_sponsor_await_reports(struct lp_sponsor *sponsor, double seconds);

int lp_sponsor_count_answers(const struct lp_sponsor *sponsor, enum lp_join_kind kind);

/* Each of the next three ends the attempt. */

void lp_sponsor_admit(struct lp_sponsor *sponsor);

/* Those that owe an answer lose their links, and may apply again. */
void lp_sponsor_postpone(struct lp_sponsor *sponsor);

/* Turns away for good those that owe an answer, and postpones the others; or with a `reason`, turns
 * them away too. */
void lp_sponsor_refuse(struct lp_sponsor *sponsor, const char *reason);

#endif
