#include "bootstrap/dial.h"

#include <errno.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"

/* How long an address has to itself before the next is tried as well. A peer that accepted the
 * connection is most likely the right one and merely busy, so it gets longer. */
static const double connect_delay = 0.3;
static const double answer_delay = 3.0;
static const double retry_delay = 0.25, slow_retry_delay = 5;
static const double longest_silence = 120; /* as for a blocking connect() */
/* A stranger at the address accepts every attempt, and ends it within this time. */
static const double stranger_seconds = 1.0;

bool lp_dial_is_due(struct lp_dial *dial, uint32_t route)
{
    if (dial->sent_key || route > dial->started || dial->routes[route].attempt)
        return false;
    double now = lp_running_time();
    if (route < dial->started)
        return now >= dial->routes[route].next_attempt;
    if (now < dial->next_start)
        return false;
    dial->started++;
    dial->next_start = now + connect_delay;
    return true;
}

void lp_dial_note_accepted(struct lp_dial *dial, struct lp_route *route)
{
    route->accepted_at = lp_running_time();
    if (route->outcome == 0)
        dial->next_start = route->accepted_at + answer_delay;
}

void lp_dial_note_failure(struct lp_dial *dial, struct lp_route *route, int cause)
{
    if (route->outcome == 0 && route == &dial->routes[dial->started - 1])
        dial->next_start = 0;
    route->outcome = cause;
    double now = lp_running_time();
    bool is_long_gone = cause == ECONNREFUSED && now - dial->began > longest_silence;
    route->next_attempt = now + (is_long_gone ? slow_retry_delay : retry_delay);
}

struct lp_dial_status lp_dial_status(const struct lp_dial *dial)
{
    double now = lp_running_time();
    struct lp_dial_status status = {now - dial->began, .failed = true};
    bool may_be_in_outage = false;
    for (const struct lp_route *route = dial->routes; route < dial->routes + dial->addresses.count;
         route++) {
        int outcome = route->outcome;
        bool met_stranger = outcome == EPROTO || outcome == ECONNRESET;
        if (route->accepted_at > 0 &&
            (!met_stranger || now > route->accepted_at + stranger_seconds))
            return (struct lp_dial_status){status.seconds, .accepted = true};
        if (outcome == ECONNREFUSED || met_stranger)
            status.refused = true;
        else /* unless this host has no way there at all */
            may_be_in_outage |=
                outcome != ENETUNREACH && outcome != EADDRNOTAVAIL && outcome != EAFNOSUPPORT;
        status.failed &= outcome == ETIMEDOUT ? status.seconds > longest_silence : outcome != 0;
    }
    status.refused &= !may_be_in_outage;
    return status;
}

void lp_dial_explain(const struct lp_dial *dial)
{
    const struct lp_peers *peers = dial->peers;
    int peer = dial->connection.peer;
    lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d cannot reach rank %d on %s%s", peers->rank, peer,
            peers->info[peer].host_name,
            dial->addresses.count ? " at" : ", which has no address that leads off its host");
    for (uint32_t number = 0; number < dial->addresses.count; number++) {
        int cause = dial->routes[number].outcome;
        char address[LP_ADDRESS_TEXT_BYTES];
        lp_address_format(&dial->addresses.at[number], address);
        const char *words = cause == EPROTO ? "something else answered" : strerror(cause);
        lp_fail(LPCOLL_ERROR_PEER, peer, "%s%s %s (%s)", lpcoll_last_error(), number ? "," : "",
                address, cause ? words : "no answer");
    }
}
