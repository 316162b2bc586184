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
    uint64_t number = ++sampler->large_calls;
    return number <= FIRST_CALLS || lp_hash(0, number) % ONE_CALL_IN == 0;
}

static void watch(struct lp_sampler *sampler, int peer)
{
    struct lp_sampled_link *link = &sampler->by_peer[peer];
    if (link->schedule == sampler->schedules)
        return;
    link->schedule = sampler->schedules;
    link->latest = lp_link_delivery(sampler->links, peer);
    link->since_ack = link->in_call = (struct lp_link_sample){.peer = peer};
    sampler->busy_count += link->latest.is_busy;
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

static void add_sample(struct lp_link_sample *sum, const struct lp_link_sample *part)
{
    *sum = (struct lp_link_sample){part->peer, sum->bytes + part->bytes, sum->busy + part->busy,
                                   sum->least_share + part->least_share,
                                   sum->most_share + part->most_share};
}

/* What happened between two samples is not known, so the interval gives two bounds. */
static void add_interval(struct lp_sampled_link *link, float seconds, float share)
{
    struct lp_link_sample *sample = &link->since_ack;
    /* TCP holds an ack back for up to 40 ms, while the receiver reads nothing and nothing follows.
     */
    bool may_be_delayed = sample->busy > 0 && link->before.last_ack > 0 &&
                          link->latest.bytes >= link->before.last_ack;
    if (link->before.is_busy && link->latest.is_busy) {
        sample->busy += seconds;
        sample->least_share += share;
    }
    if (link->before.is_busy || link->latest.is_busy)
        sample->most_share += share;
    sample->bytes = (float)(link->latest.bytes - link->before.bytes);
    if (sample->bytes > 0 && !may_be_delayed)
        add_sample(&link->in_call, sample);
    if (sample->bytes > 0)
        *sample = (struct lp_link_sample){.peer = sample->peer};
}

static void take_sample(struct lp_sampler *sampler, double now)
{
    int at_both_ends = 0, at_either_end = 0;
    sampler->busy_count = 0;
    for (int i = 0; i < sampler->peer_count; i++) {
        struct lp_sampled_link *link = &sampler->by_peer[sampler->peers[i]];
        link->before = link->latest;
        link->latest = lp_link_delivery(sampler->links, sampler->peers[i]);
        at_both_ends += link->before.is_busy && link->latest.is_busy;
        at_either_end += link->before.is_busy || link->latest.is_busy;
        sampler->busy_count += link->latest.is_busy;
    }
    float seconds = (float)(now - sampler->latest);
    for (int i = 0; i < sampler->peer_count; i++)
        add_interval(&sampler->by_peer[sampler->peers[i]], seconds,
                     seconds / (float)LP_MAX(at_either_end, 1));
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
        add_sample(&link->unreported, &link->in_call);
    }
}

void lp_sampler_report(struct lp_sampler *sampler, struct lp_report *report)
{
    report->sampled = (float)sampler->unreported_seconds;
    for (int peer = 0; sampler->unreported_seconds > 0 && peer < sampler->links->size; peer++) {
        struct lp_link_sample *sample = &sampler->by_peer[peer].unreported;
        if (sample->bytes == 0)
            continue;
        if (report->link_count < LP_REPORT_LINKS)
            report->links[report->link_count++] = *sample;
        else
            report->omits_links = true;
        *sample = (struct lp_link_sample){0};
    }
    sampler->unreported_seconds = 0;
}
