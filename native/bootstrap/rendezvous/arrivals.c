#include "bootstrap/rendezvous/arrivals.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"

enum { MOST_RANGES_NAMED = 8 };

static void note(struct lp_arrivals *arrivals, const struct lp_rendezvous_header *greeting)
{
    struct lp_arrival *arrival = &arrivals->by_rank[greeting->rank];
    arrivals->missing -= !arrival->is_present;
    *arrival = (struct lp_arrival){greeting->sender, .is_present = true};
    memcpy(arrival->process, greeting->text, strnlen(greeting->text, sizeof arrival->process - 1));
}

lpcoll_result lp_arrivals_init(struct lp_arrivals *arrivals, int size)
{
    *arrivals =
        (struct lp_arrivals){size, size, lp_allocate((size_t)size, sizeof(struct lp_arrival))};
    if (!arrivals->by_rank)
        return LPCOLL_ERROR_SYSTEM;
    struct lp_rendezvous_header own = lp_rendezvous_greeting(LP_RENDEZVOUS_JOIN, 0, size);
    note(arrivals, &own);
    return LPCOLL_SUCCESS;
}

bool lp_arrivals_is_plausible(const struct lp_rendezvous_header *join)
{
    return join->rank >= 0 && join->rank < join->size && join->size <= LPCOLL_MAX_RANKS;
}

lpcoll_result lp_arrivals_add(struct lp_arrivals *arrivals, const struct lp_rendezvous_header *join)
{
    if (join->version != LP_RENDEZVOUS_VERSION)
        return lp_rendezvous_fail_version(join, 0);
    if (join->size != arrivals->size && join->rank != 0)
        return lp_fail(LPCOLL_ERROR_MISMATCH, join->rank,
                       "ranks disagree on the size: rank 0 has %d, rank %d has %d (%.95s)",
                       arrivals->size, join->rank, join->size, join->text);
    const struct lp_arrival *earlier = &arrivals->by_rank[join->rank];
    if (earlier->is_present)
        return lp_fail(LPCOLL_ERROR_MISMATCH, join->rank,
                       "there are two of rank %d: %s and %.95s; give each a rank of its own, and "
                       "each job a port of its own",
                       join->rank, earlier->process, join->text);
    note(arrivals, join);
    return LPCOLL_SUCCESS;
}

void lp_arrivals_remove(struct lp_arrivals *arrivals, int rank)
{
    arrivals->by_rank[rank].is_present = false;
    arrivals->by_rank[rank].lost_at = lp_running_time();
    arrivals->missing++;
}

lpcoll_result lp_arrivals_check_losses(const struct lp_arrivals *arrivals)
{
    double now = lp_running_time();
    for (int rank = 0; rank < arrivals->size; rank++) {
        const struct lp_arrival *arrival = &arrivals->by_rank[rank];
        if (arrival->lost_at > 0 && now > arrival->lost_at + LP_RECONNECT_SECONDS)
            return lp_fail(LPCOLL_ERROR_PEER, rank,
                           "rank %d (%s) died in the rendezvous, before all ranks had come", rank,
                           arrival->process);
    }
    return LPCOLL_SUCCESS;
}

/* The first rank from `rank` on that is present, or that is not; or the size. */
static int find(const struct lp_arrivals *arrivals, int rank, bool is_present)
{
    while (rank < arrivals->size && arrivals->by_rank[rank].is_present != is_present)
        rank++;
    return rank;
}

int lp_arrivals_describe_missing(const struct lp_arrivals *arrivals, char *text, size_t bytes)
{
    char list[MOST_RANGES_NAMED * sizeof ", 4094-4095" + sizeof " and 4096 more"];
    char *next = list;
    int lowest = find(arrivals, 0, false);
    int unnamed = arrivals->missing;
    for (int ranges = 0, first = lowest; ranges < MOST_RANGES_NAMED && unnamed > 0; ranges++) {
        int end = find(arrivals, first, true);
        next += sprintf(next, "%s%d", ranges ? ", " : "", first);
        if (end - first > 1)
            next += sprintf(next, "-%d", end - 1);
        unnamed -= end - first;
        first = find(arrivals, end, false);
    }
    *next = '\0';
    if (unnamed > 0)
        sprintf(next, " and %d more", unnamed);
    snprintf(text, bytes, "rank%s %s", arrivals->missing > 1 ? "s" : "", list);
    return lowest;
}
