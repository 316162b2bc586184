#include "api/sponsor.h"

#include <string.h>

#include "base/clock.h"
#include "base/log.h"

/* A newcomer that runs does nothing but wait for its place. */
static const double answer_seconds = 3;

static const struct lp_bytes no_body = {0};

static struct lp_join_link *link_of(const struct lp_sponsor *sponsor, int i)
{
    return &sponsor->newcomers[i]->link;
}

/* ---- Waiting ---- */

struct round {
    struct lp_sponsor *sponsor;
    bool needs_answers; /* and not only its own messages to go out */
    double deadline;
};

static bool is_awaited(const struct round *round, int i)
{
    const struct lp_join_link *link = link_of(round->sponsor, i);
    return link->fd >= 0 &&
           (round->needs_answers ? round->sponsor->answers[i] == 0 : link->writer.unsent > 0);
}

static lpcoll_result attempt_round(void *context, struct lp_attempt *attempt)
{
    const struct round *round = context;
    struct lp_sponsor *sponsor = round->sponsor;
    bool is_complete = true;
    for (int i = 0; i < sponsor->placed; i++) {
        if (sponsor->answers[i] == 0)
            sponsor->answers[i] = lp_join_receive(link_of(sponsor, i), LP_PEER_INFO_BYTES);
        is_complete &= !is_awaited(round, i);
    }
    if (is_complete || lp_running_time() > round->deadline ||
        lp_monitor_await_failure(sponsor->monitor, 0) != LPCOLL_SUCCESS)
        return LPCOLL_SUCCESS;
    attempt->untimed = true;
    return LPCOLL_PENDING;
}

static lpcoll_result arm_round(void *context, struct lp_events *events)
{
    const struct round *round = context;
    for (int i = 0; i < round->sponsor->placed; i++) {
        if (is_awaited(round, i))
            events->at[events->count++] = lp_join_event(link_of(round->sponsor, i));
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result await_round(struct lp_sponsor *sponsor, bool needs_answers, double seconds)
{
    static const struct lp_wait_ops ops = {attempt_round, .arm = arm_round};
    struct lp_waiter waiter = {sponsor->options, sponsor->rank, .interruptible = true};
    struct round round = {sponsor, needs_answers, lp_running_time() + seconds};
    struct pollfd events[LP_MOST_NEWCOMERS + 1];
    return lp_wait(&waiter, &ops, &round, events);
}

/* ---- An attempt ---- */

int lp_sponsor_count_waiting(struct lp_sponsor *sponsor)
{
    int waiting = 0;
    for (int i = 0; i < sponsor->count; i++) {
        struct lp_newcomer *newcomer = sponsor->newcomers[i];
        if (newcomer->link.fd >= 0) {
            sponsor->newcomers[i] = sponsor->newcomers[waiting];
            sponsor->newcomers[waiting++] = newcomer;
        }
    }
    return waiting;
}

void lp_sponsor_place(struct lp_sponsor *sponsor, struct lp_place first, int count)
{
    sponsor->placed = count;
    for (int i = 0; i < count; i++) {
        sponsor->places[i] = first;
        sponsor->places[i].rank += i;
        sponsor->answers[i] = 0;
        lp_join_post(link_of(sponsor, i), LP_JOIN_PLACE, "",
                     (struct lp_bytes){&sponsor->places[i], sizeof first});
    }
}

lpcoll_result lp_sponsor_gather_info(struct lp_sponsor *sponsor, union lp_peer_info *info)
{
    LP_TRY(await_round(sponsor, true, LP_MIN(answer_seconds, sponsor->places[0].seconds)));
    for (int i = 0; i < sponsor->placed; i++) {
        const struct lp_rendezvous_reader *reader = &link_of(sponsor, i)->reader;
        if (sponsor->answers[i] == LP_JOIN_INFO && reader->header.body_bytes == sizeof *info)
            memcpy(&info[sponsor->places[i].rank], reader->body, sizeof *info);
        if (info[sponsor->places[i].rank].version[0] == '\0')
            sponsor->answers[i] = 0;
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_sponsor_share_info(struct lp_sponsor *sponsor, struct lp_bytes info,
                                    double seconds)
{
    for (int i = 0; i < sponsor->placed; i++) {
        sponsor->answers[i] = 0;
        lp_join_post(link_of(sponsor, i), LP_JOIN_PEERS, "", info);
    }
    lpcoll_result result = await_round(sponsor, false, seconds);
    for (int i = 0; i < sponsor->placed; i++) {
        if (lp_join_is_sending(link_of(sponsor, i))) /* `info` does not last */
            lp_join_close(link_of(sponsor, i));
    }
    return result;
}

lpcoll_result lp_sponsor_await_reports(struct lp_sponsor *sponsor, double seconds)
{
    return await_round(sponsor, true, seconds);
}

int lp_sponsor_count_answers(const struct lp_sponsor *sponsor, enum lp_join_kind kind)
{
    int count = 0;
    for (int i = 0; i < sponsor->placed; i++)
        count += sponsor->answers[i] == kind;
    return count;
}

/* ---- Its end ---- */

static void dismiss(struct lp_sponsor *sponsor, int i, enum lp_join_kind verdict, const char *why)
{
    lp_join_post(link_of(sponsor, i), verdict, why, no_body);
    lp_join_close(link_of(sponsor, i));
    if (why[0])
        lp_log(sponsor->options, LPCOLL_LOG_WARNING,
               "rank %d does not admit %s, which was to be rank %d: %s", sponsor->rank,
               sponsor->newcomers[i]->process, sponsor->places[i].rank, why);
}

static const char *explain_silence(const struct lp_sponsor *sponsor, int i)
{
    return link_of(sponsor, i)->fd < 0 ? "it has gone" : "it has not answered in time";
}

void lp_sponsor_admit(struct lp_sponsor *sponsor)
{
    for (int i = 0; i < sponsor->placed; i++)
        dismiss(sponsor, i, LP_JOIN_ADMITTED, "");
}

void lp_sponsor_postpone(struct lp_sponsor *sponsor)
{
    for (int i = 0; i < sponsor->placed; i++) {
        if (sponsor->answers[i] == 0)
            dismiss(sponsor, i, LP_JOIN_POSTPONED, explain_silence(sponsor, i));
        else
            lp_join_post(link_of(sponsor, i), LP_JOIN_POSTPONED, "", no_body);
    }
}

void lp_sponsor_refuse(struct lp_sponsor *sponsor, const char *reason)
{
    for (int i = 0; i < sponsor->placed; i++) {
        char own[LP_RENDEZVOUS_TEXT_BYTES];
        memcpy(own, link_of(sponsor, i)->reader.header.text, sizeof own);
        if (sponsor->answers[i] == 0)
            dismiss(sponsor, i, LP_JOIN_REFUSED, explain_silence(sponsor, i));
        else if (reason)
            dismiss(sponsor, i, LP_JOIN_REFUSED,
                    sponsor->answers[i] == LP_JOIN_FAILED && own[0] ? own : reason);
        else
            lp_join_post(link_of(sponsor, i), LP_JOIN_POSTPONED, "", no_body);
    }
}
