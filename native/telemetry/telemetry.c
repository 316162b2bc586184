#include "telemetry/telemetry.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/util.h"
#include "control/tree.h"
#include "telemetry/process.h"

static const double longest_clock_wait = 2;

/* Since the last time. */
static double take_seconds(const _Atomic uint64_t *total, uint64_t *taken)
{
    uint64_t earlier = *taken;
    *taken = atomic_load_explicit(total, memory_order_relaxed);
    return 1e-9 * (double)(int64_t)(*taken - earlier);
}

/* ---- Opening and closing ---- */

lpcoll_result lp_telemetry_init(struct lp_telemetry *telemetry, int rank, int size)
{
    telemetry->rank = rank;
    telemetry->peers = lp_allocate((size_t)size, sizeof *telemetry->peers);
    return telemetry->peers ? lp_trace_read_settings(&telemetry->settings) : LPCOLL_ERROR_SYSTEM;
}

struct clock_wait {
    const struct lp_telemetry *telemetry;
    double deadline;
};

/* So that even a short job's trace has the offset. */
static lpcoll_result await_clock(void *context, struct lp_attempt *attempt)
{
    const struct clock_wait *wait = context;
    struct lp_monitor *monitor = wait->telemetry->monitor;
    attempt->untimed = true;
    attempt->poll_seconds = LP_LOCAL_POLL_SECONDS;
    bool goes_on = isinf(lp_monitor_clock_offset(monitor).uncertainty) &&
                   !lp_monitor_has_ended(monitor, lp_tree_parent(wait->telemetry->rank)) &&
                   lp_running_time() < wait->deadline;
    return goes_on ? LPCOLL_PENDING : LPCOLL_SUCCESS;
}

lpcoll_result lp_telemetry_open(struct lp_telemetry *telemetry, const struct lp_links *links,
                                const struct lp_topology *topology, struct lp_waiter *waiter)
{
    telemetry->monitor = waiter->monitor;
    telemetry->survey = lp_monitor_survey(waiter->monitor);
    telemetry->sampler.links = links;
    lp_telemetry_note_links(telemetry);
    telemetry->stragglers = (struct lp_stragglers){waiter->options, links->peers, topology,
                                                   waiter->monitor, .next_survey = INFINITY};
    if (telemetry->rank == 0 && topology->size > 1)
        LP_TRY(lp_stragglers_init(&telemetry->stragglers));
    if (telemetry->settings.folder) {
        static const struct lp_wait_ops ops = {.attempt = await_clock};
        LP_TRY(lp_wait(waiter, &ops,
                       &(struct clock_wait){telemetry, lp_running_time() + longest_clock_wait},
                       NULL));
        telemetry->trace =
            lp_trace_open(&telemetry->settings, waiter->options, links->peers, waiter->monitor);
    }
    /* Between two hosts, there is no other link to compare with. */
    telemetry->samples_links = topology->host_count > 2 || telemetry->trace;
    telemetry->opened_at = telemetry->finished_at = lp_now();
    telemetry->process_waited = lp_process_waits.within_lpcoll;
    telemetry->waited_outside = lp_process_waits.outside;
    lp_process_note_place((struct lp_job_place){telemetry->rank, topology->size});
    return LPCOLL_SUCCESS;
}

void lp_telemetry_close(struct lp_telemetry *telemetry)
{
    if (telemetry->trace)
        lp_trace_close(telemetry->trace);
    telemetry->trace = NULL;
    lp_sampler_free(&telemetry->sampler);
    lp_stragglers_free(&telemetry->stragglers);
}

void lp_telemetry_free(struct lp_telemetry *telemetry)
{
    free(telemetry->settings.folder);
    free(telemetry->peers);
}

void lp_telemetry_note_links(struct lp_telemetry *telemetry)
{
    const struct lp_links *links = telemetry->sampler.links;
    for (int peer = 0; links && peer < links->size; peer++) {
        if (links->to[peer].state == LP_LINK_READY)
            lp_note_transport(&telemetry->peers[peer].collectives,
                              lp_link_transport_name(links, peer));
    }
}

/* ---- A collective ---- */

void lp_telemetry_begin(struct lp_telemetry *telemetry, const struct lp_signature *signature,
                        double now)
{
    /* To have waited in another library is as good as to have come earlier, and waited here. */
    double outside = take_seconds(&lp_process_waits.outside, &telemetry->waited_outside);
    double elsewhere = take_seconds(&lp_process_waits.within_lpcoll, &telemetry->process_waited);
    outside = LP_MIN(outside, now - telemetry->finished_at);
    double away = now - telemetry->finished_at - outside;
    elsewhere = LP_MIN(elsewhere, away);
    telemetry->totals.away += away;
    telemetry->totals.own += away - elsewhere;
    telemetry->totals.waited += outside;
    telemetry->totals.arrivals += (uint64_t)(int64_t)(1e9 * (now - outside));
    telemetry->start = now;
    telemetry->wait_seconds = telemetry->codec_seconds = 0;
    telemetry->wants_samples =
        telemetry->samples_links && lp_sampler_chooses(&telemetry->sampler, signature);
    if (telemetry->trace && !telemetry->has_failed)
        lp_trace_begin_call(telemetry->trace, signature, now, elsewhere, outside);
}

void lp_telemetry_note_arrival(struct lp_telemetry *telemetry)
{
    double now = lp_now();
    telemetry->totals.away += now - telemetry->start;
    telemetry->totals.own += now - telemetry->start;
    telemetry->totals.arrivals += (uint64_t)(1e9 * (now - telemetry->start));
    if (telemetry->trace)
        lp_phases_add_stream(&telemetry->trace->phases, now);
}

struct lp_sampler *lp_telemetry_sampler(struct lp_telemetry *telemetry,
                                        const struct lp_schedule *schedule)
{
    struct lp_sampler *sampler = &telemetry->sampler;
    telemetry->is_sampling = telemetry->wants_samples && lp_sampler_begin(sampler, schedule);
    for (int i = 0; telemetry->is_sampling && i < sampler->peer_count; i++) {
        int peer = sampler->peers[i];
        sampler->by_peer[peer].sent_before = lp_bytes_sent(&telemetry->peers[peer].collectives);
    }
    return telemetry->is_sampling ? sampler : NULL;
}

void lp_telemetry_note_pause(void *observer, struct lp_pause pause)
{
    struct lp_telemetry *telemetry = observer;
    if (pause.peer == LP_NO_RANK)
        return;
    telemetry->wait_seconds += pause.until - pause.since;
    lp_count_wait(&telemetry->peers[pause.peer].collectives, pause.until - pause.since);
    if (telemetry->trace)
        lp_phases_add_wait(&telemetry->trace->phases, pause);
}

void lp_telemetry_note_codec(struct lp_telemetry *telemetry, double since, double until)
{
    telemetry->codec_seconds += until - since;
    if (telemetry->trace)
        lp_phases_add_codec(&telemetry->trace->phases, since, until);
}

static void end_sampling(struct lp_telemetry *telemetry)
{
    struct lp_sampler *sampler = &telemetry->sampler;
    telemetry->is_sampling = false;
    lp_sampler_end(sampler);
    for (int i = 0; telemetry->trace && i < sampler->peer_count; i++) {
        int peer = sampler->peers[i];
        const struct lp_sampled_link *link = &sampler->by_peer[peer];
        lp_trace_link(telemetry->trace, &link->in_call,
                      lp_link_transport_name(sampler->links, peer),
                      lp_bytes_sent(&telemetry->peers[peer].collectives) - link->sent_before,
                      sampler->latest - sampler->began);
    }
}

static void report(struct lp_telemetry *telemetry, uint64_t surveyed, uint64_t finished)
{
    struct lp_report report = {surveyed, telemetry->rank, (int32_t)getpid(),
                               .clock = lp_monitor_clock_offset(telemetry->monitor)};
    struct lp_job_place place = lp_process_place();
    report.job_rank = place.rank;
    report.job_size = place.size;
    if (finished - surveyed < LP_CALLS_REMEMBERED)
        report.totals = telemetry->totals_at[surveyed % LP_CALLS_REMEMBERED];
    lp_sampler_report(&telemetry->sampler, &report);
    lp_monitor_report(telemetry->monitor, &report);
}

void lp_telemetry_end(struct lp_telemetry *telemetry, lpcoll_stats *stats, double now)
{
    stats->seconds = now - telemetry->start;
    stats->wait_seconds = telemetry->wait_seconds;
    stats->codec_seconds = telemetry->codec_seconds;
    telemetry->finished_at = now;
    lp_process_note_wait(telemetry->wait_seconds);
    take_seconds(&lp_process_waits.within_lpcoll, &telemetry->process_waited);
    telemetry->totals.elapsed = now - telemetry->opened_at;
    telemetry->totals.waited += telemetry->wait_seconds;
    telemetry->totals_at[stats->calls % LP_CALLS_REMEMBERED] = telemetry->totals;
    if (telemetry->trace)
        lp_trace_end_call(telemetry->trace, stats, now);
    if (telemetry->is_sampling)
        end_sampling(telemetry);

    uint64_t surveyed = atomic_load_explicit(&telemetry->survey->due, memory_order_relaxed);
    if (surveyed > 0 && surveyed <= stats->calls)
        report(telemetry, surveyed, stats->calls);
    if (telemetry->totals.elapsed >= telemetry->stragglers.next_survey)
        lp_stragglers_advance(&telemetry->stragglers, stats->calls, telemetry->totals.elapsed);
}

void lp_telemetry_fail(struct lp_telemetry *telemetry, uint64_t call)
{
    if (telemetry->trace && !telemetry->has_failed)
        lp_trace_fail_call(telemetry->trace, call);
    telemetry->has_failed = true;
}

/* ---- A send or receive ---- */

void lp_telemetry_count_message(struct lp_telemetry *telemetry, int peer, const lpcoll_stats *stats)
{
    struct lp_channel_counters *counters = &telemetry->peers[peer].messages;
    lp_note_transport(counters, stats->transport);
    lp_count_bytes(counters, stats->bytes_sent);
    lp_count_wait(counters, stats->wait_seconds);
    lp_process_note_wait(stats->wait_seconds);
}
