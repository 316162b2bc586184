#include "telemetry/sampler.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/util.h"

enum { LEAST_VALUES = 32 * 1024, FIRST_CALLS = 32, ONE_CALL_IN = 16 };

/* A sample takes a system call for each peer. */
static const double seconds_per_peer = 10e-6;
/* A sleep is a small share of the time for which the same links have been busy. */
static const double sleep_share = 1.0 / 4, shortest_sleep = 100e-6, longest_sleep = 5e-3;

void lp_sampler_free(struct lp_sampler *sampler)
{
    free(sampler->by_peer);
    free(sampler->peers);
    *sampler = (struct lp_sampler){0};
}

/* At random, or a step whose calls divide the period would always show the same one. */
bool lp_sampler_chooses(struct lp_sampler *sampler, const struct lp_signature *signature)
{
    if (signature->count < LEAST_VALUES)
        return false;
    return ++sampler->large_calls <= FIRST_CALLS ||
           lp_hash(0, sampler->large_calls) % ONE_CALL_IN == 0;
}

static void watch(struct lp_sampler *sampler, int peer)
{
    struct lp_sampled_link *link = &sampler->by_peer[peer];
    if (link->schedule == sampler->schedules)
        return;
    link->schedule = sampler->schedules;
    link->delivered = lp_link_delivered(sampler->links, peer, &link->is_busy);
    link->in_call = (struct lp_link_sample){.peer = peer};
    sampler->busy_count += link->is_busy;
    sampler->peers[sampler->peer_count++] = peer;
}

bool lp_sampler_begin(struct lp_sampler *sampler, const struct lp_schedule *schedule)
{
    size_t size = (size_t)sampler->links->size;
    if (!sampler->by_peer) /* most of whose pages stay untouched in a large job */
        sampler->by_peer = calloc(size, sizeof *sampler->by_peer);
    if (!sampler->peers)
        sampler->peers = calloc(size, sizeof *sampler->peers);
    if (!sampler->by_peer || !sampler->peers)
        return false;
    sampler->schedules++;
    sampler->peer_count = sampler->busy_count = 0;
    for (const struct lp_step *step = schedule->steps;
         step < schedule->steps + schedule->step_count; step++) {
        for (int i = 0; i < step->target_count; i++) {
            int peer = lp_step_target(schedule, step, i);
            if (peer != schedule->rank)
                watch(sampler, peer);
        }
    }
    sampler->began = sampler->latest = sampler->changed_at = lp_now();
    return true;
}

/* What happened between two samples is not known, so the interval gives two bounds. */
static void take_sample(struct lp_sampler *sampler, double now)
{
    int at_both_ends = 0, at_either_end = 0;
    sampler->busy_count = 0;
    for (int i = 0; i < sampler->peer_count; i++) {
        struct lp_sampled_link *link = &sampler->by_peer[sampler->peers[i]];
        link->was_busy = link->is_busy;
        uint64_t delivered = lp_link_delivered(sampler->links, sampler->peers[i], &link->is_busy);
        link->in_call.bytes += (float)(delivered - link->delivered);
        link->delivered = delivered;
        at_both_ends += link->was_busy && link->is_busy;
        at_either_end += link->was_busy || link->is_busy;
        sampler->busy_count += link->is_busy;
    }
    float seconds = (float)(now - sampler->latest);
    for (int i = 0; i < sampler->peer_count; i++) {
        struct lp_sampled_link *link = &sampler->by_peer[sampler->peers[i]];
        if (link->was_busy && link->is_busy) {
            link->in_call.busy += seconds;
            link->in_call.least_share += seconds / (float)at_either_end;
        }
        if (link->was_busy || link->is_busy)
            link->in_call.most_share += seconds / (float)at_either_end;
    }
    sampler->latest = now;
    if (at_both_ends != at_either_end)
        sampler->changed_at = now;
}

double lp_sampler_sample(struct lp_sampler *sampler)
{
    double now = lp_now();
    if (now - sampler->latest < seconds_per_peer * sampler->peer_count)
        return shortest_sleep; /* since what was just sent has not been seen */
    take_sample(sampler, now);
    if (sampler->busy_count == 0)
        return 0;
    return LP_MIN(LP_MAX(sleep_share * (now - sampler->changed_at), shortest_sleep), longest_sleep);
}

void lp_sampler_end(struct lp_sampler *sampler)
{
    take_sample(sampler, lp_now());
    sampler->unreported_seconds += sampler->latest - sampler->began;
    for (int i = 0; i < sampler->peer_count; i++) {
        struct lp_sampled_link *link = &sampler->by_peer[sampler->peers[i]];
        link->unreported.peer = link->in_call.peer;
        link->unreported.bytes += link->in_call.bytes;
        link->unreported.busy += link->in_call.busy;
        link->unreported.least_share += link->in_call.least_share;
        link->unreported.most_share += link->in_call.most_share;
    }
}

void lp_sampler_report(struct lp_sampler *sampler, struct lp_report *report)
{
    report->sampled = (float)sampler->unreported_seconds;
    for (int peer = 0; sampler->unreported_seconds > 0 && peer < sampler->links->size; peer++) {
        struct lp_link_sample *sample = &sampler->by_peer[peer].unreported;
        if (sample->bytes == 0 && sample->busy == 0)
            continue;
        if (report->link_count < LP_REPORT_LINKS)
            report->links[report->link_count++] = *sample;
        else
            report->omits_links = true;
        *sample = (struct lp_link_sample){0};
    }
    sampler->unreported_seconds = 0;
}
