#include "control/search.h"

#include "base/clock.h"

/* At the end of a job, this rank is about to leave as well. */
static const double first_delay = 0.5;
/* Longer than an answer takes. A rank that can only dial out may be searching too, and has as long.
 */
static const double answer_seconds = 2.0;

lpcoll_result lp_search_advance(struct lp_search *search, struct lp_sockets *sockets)
{
    const struct lp_gossip *gossip = sockets->gossip;
    double now = lp_running_time();
    if (search->began == 0)
        search->began = now;
    for (; search->passed < gossip->size - 1; search->passed++) {
        int rank = (gossip->rank + 1 + search->passed) % gossip->size;
        if (!lp_gossip_is_gone(gossip, rank) && !lp_sockets_were_closed(sockets, rank)) {
            if (now - search->began < first_delay)
                return LPCOLL_SUCCESS;
            LP_TRY(lp_connector_dial(sockets->connector, rank, LP_CONTROL_CHANNEL, &search->dial));
            struct lp_dial_status status = lp_dial_status(search->dial);
            /* A rank with an open connection is there, and can only dial out. */
            if (status.refused && lp_sockets_have_hung_up(sockets, rank))
                search->last_refusal = now;
            else if (status.seconds > answer_seconds && !status.accepted)
                search->is_unsure = true;
            else
                return LPCOLL_SUCCESS;
        }
        lp_connector_cancel(&search->dial);
    }
    if (search->is_unsure) /* so some rank may be left */
        *search = (struct lp_search){.began = search->began};
    else
        search->is_alone = search->last_refusal == 0 || now - search->last_refusal > answer_seconds;
    return LPCOLL_SUCCESS;
}

void lp_search_end(struct lp_search *search)
{
    lp_connector_cancel(&search->dial);
    *search = (struct lp_search){0};
}
