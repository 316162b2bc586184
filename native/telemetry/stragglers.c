#include "telemetry/stragglers.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/util.h"
#include "telemetry/process.h"

/* Surveys become rarer as a job goes on. Each brings rank 0 a kilobyte from every rank. */
static const double shortest_period = 0.05, longest_period = 10, age_share = 1.0 / 16;
static const double shortest_period_per_rank = 2e-3;
static const double lost_survey_seconds = 60;

enum { LEAST_SLOW_SURVEYS = 3, CALLS_PER_CALL_OF_NOTICE = 16 };

lpcoll_result lp_stragglers_init(struct lp_stragglers *stragglers)
{
    stragglers->hosts =
        lp_allocate((size_t)stragglers->topology->host_count, sizeof *stragglers->hosts);
    if (!stragglers->hosts)
        return LPCOLL_ERROR_SYSTEM;
    stragglers->next_survey = shortest_period;
    return lp_late_ranks_init(&stragglers->late, stragglers->peers->size,
                              lp_peers_crowding(stragglers->peers) > 1);
}

void lp_stragglers_free(struct lp_stragglers *stragglers)
{
    lp_process_release_warnings(stragglers);
    lp_late_ranks_free(&stragglers->late);
    free(stragglers->hosts);
    stragglers->hosts = NULL;
}

/* ---- Late ranks ---- */

/* Other libraries wait for a slow link too, and that makes the ranks behind it late. */
static bool is_behind_suspect_link(const struct lp_stragglers *stragglers, struct lp_late_rank late)
{
    uint64_t suspected_in =
        stragglers->hosts[stragglers->topology->host_of[late.rank]].suspected_in;
    return suspected_in > 0 && suspected_in + late.lateness.calls > stragglers->named_call;
}

static void warn_of_rank(struct lp_stragglers *stragglers, struct lp_late_rank late,
                         const struct lp_report *reports)
{
    if (is_behind_suspect_link(stragglers, late)) {
        stragglers->late.of[late.rank].was_named = false;
        return;
    }
    while (reports->rank != late.rank)
        reports++;
    const union lp_peer_info *info = &stragglers->peers->info[late.rank];
    if (!lp_process_claim_warning(stragglers, lp_hash(info->stack, (uint64_t)reports->process_id)))
        return;
    char others[64] = "", place[96] = "";
    if (reports->job_size > stragglers->peers->size)
        snprintf(place, sizeof place,
                 " That is its rank in a communicator of %d; in that of %d, it is rank %d.",
                 stragglers->peers->size, (int)reports->job_size, (int)reports->job_rank);
    if (late.others > 0)
        snprintf(others, sizeof others, " %d other rank%s about as late.", late.others,
                 late.others == 1 ? " is" : "s are");
    double delay = 1e3 * late.lateness.seconds / (double)late.lateness.calls;
    lp_log(
        stragglers->options, LPCOLL_LOG_WARNING,
        "rank %d on %s is a straggler: it came %.*f ms late on average in the last %" PRIu64
        " calls, and the others waited for it for %.0f%% of the time.%s%s The cause is in its own "
        "work between calls (process %d), such as loading data. With LPCOLL_TRACE=DIR, "
        "python -m lpcoll.trace DIR shows where the time goes.",
        late.rank, info->host_name, delay < 10 ? 2 : 0, delay, late.lateness.calls,
        100 * late.lateness.seconds / late.lateness.elapsed, place, others,
        (int)reports->process_id);
}

/* ---- Slow links ---- */

static struct lp_slow_link find_slow_link(const struct lp_stragglers *stragglers,
                                          const struct lp_report *reports)
{
    const struct lp_topology *topology = stragglers->topology;
    size_t count = 0;
    for (int i = 0; i < topology->size; i++)
        count += reports[i].link_count;
    struct lp_link_measure *links = count > 0 ? malloc(count * sizeof *links) : NULL;
    if (!links)
        return (struct lp_slow_link){.is_judged = false};
    count = 0;
    double seconds = 0;
    bool complete = true;
    for (const struct lp_report *report = reports; report < reports + topology->size; report++) {
        seconds += report->sampled / (double)topology->size;
        complete &= !report->omits_links;
        for (const struct lp_link_sample *link = report->links;
             link < report->links + report->link_count; link++) {
            int from = topology->host_of[report->rank], to = topology->host_of[link->peer];
            if (from != to)
                links[count++] =
                    (struct lp_link_measure){report->rank,
                                             from,
                                             to,
                                             stragglers->late.of[link->peer].excess > 0,
                                             link->bytes,
                                             link->busy,
                                             link->least_share,
                                             link->most_share};
        }
    }
    struct lp_slow_link found =
        lp_slow_link_find(links, count, topology->host_count, seconds, complete);
    free(links);
    return found;
}

/* Such as "node3 (rank 24 and 7 more)". */
static void name_host(const struct lp_stragglers *stragglers, int host, char *text, size_t bytes)
{
    const struct lp_topology *topology = stragglers->topology;
    int rank = topology->members[topology->first_member[host]];
    const char *name = stragglers->peers->info[rank].host_name;
    if (lp_host_size(topology, host) == 1)
        snprintf(text, bytes, "%s (rank %d)", name, rank);
    else
        snprintf(text, bytes, "%s (rank %d and %d more)", name, rank,
                 lp_host_size(topology, host) - 1);
}

static void warn_of_link(const struct lp_stragglers *stragglers, const struct lp_slow_link *slow)
{
    char host[112], other[112], link[272];
    name_host(stragglers, slow->host, host, sizeof host);
    if (slow->other_host >= 0) {
        name_host(stragglers, slow->other_host, other, sizeof other);
        snprintf(link, sizeof link, "from %s to %s", host, other);
    } else {
        snprintf(link, sizeof link, "of %s", host);
    }
    const char *verb = slow->other_host >= 0 || slow->sends_slowly == slow->receives_slowly
                           ? "carries"
                       : slow->sends_slowly ? "sends"
                                            : "receives";
    lp_log(
        stragglers->options, LPCOLL_LOG_WARNING,
        "the link %s is slow: it %s about %.0f Mbit/s, and the other links about %.0f. The "
        "whole job waits for it. To test the links, run python -m lpcoll.info --measure on these "
        "hosts.",
        link, verb, 1e-6 * slow->rate, 1e-6 * slow->usual_rate);
}

static bool involves(const struct lp_slow_link *slow, int host)
{
    return host >= 0 && (slow->host == host || slow->other_host == host);
}

static void judge_links(struct lp_stragglers *stragglers, const struct lp_report *reports)
{
    struct lp_slow_link slow = find_slow_link(stragglers, reports);
    if (!slow.is_judged)
        return;
    if (slow.host < 0) {
        stragglers->suspected_times -= stragglers->suspected_times > 0;
        return;
    }
    stragglers->hosts[slow.host].suspected_in = stragglers->named_call;
    struct lp_slow_link *suspect = &stragglers->suspect;
    bool is_again = stragglers->suspected_times > 0 &&
                    (involves(suspect, slow.host) || involves(suspect, slow.other_host));
    stragglers->suspected_times =
        is_again ? LP_MIN(stragglers->suspected_times + 1, LEAST_SLOW_SURVEYS) : 1;
    if (!is_again || slow.other_host < 0 || suspect->other_host >= 0)
        *suspect = slow; /* but a host says more than a pair */
    if (stragglers->suspected_times < LEAST_SLOW_SURVEYS)
        return;
    bool *first = &stragglers->hosts[suspect->host].was_named;
    bool *second =
        suspect->other_host < 0 ? first : &stragglers->hosts[suspect->other_host].was_named;
    int rank = stragglers->topology->members[stragglers->topology->first_member[suspect->host]];
    if (!*first && !*second &&
        lp_process_claim_warning(stragglers, stragglers->peers->info[rank].host))
        warn_of_link(stragglers, suspect);
    *first = *second = true;
}

/* ---- Surveys ---- */

void lp_stragglers_advance(struct lp_stragglers *stragglers, uint64_t call, double elapsed)
{
    const struct lp_survey *survey = lp_monitor_survey(stragglers->monitor);
    if (stragglers->is_open && survey->is_complete) {
        struct lp_late_rank late = lp_late_ranks_judge(&stragglers->late, survey->reports);
        judge_links(stragglers, survey->reports);
        if (late.rank != LP_NO_RANK)
            warn_of_rank(stragglers, late, survey->reports);
    } else if (stragglers->is_open && (elapsed < stragglers->asked_at + lost_survey_seconds ||
                                       call < stragglers->named_call + 2)) {
        return;
    }
    /* Where calls are quick, the question needs some to get round. */
    uint64_t notice = (call - stragglers->asked_in) / CALLS_PER_CALL_OF_NOTICE;
    stragglers->named_call = call + 1 + LP_MIN(notice, 1024);
    lp_monitor_begin_survey(stragglers->monitor, stragglers->named_call);
    stragglers->is_open = true;
    stragglers->asked_in = call;
    stragglers->asked_at = elapsed;
    double least = LP_MAX(shortest_period, shortest_period_per_rank * stragglers->peers->size);
    stragglers->next_survey = elapsed + LP_MAX(LP_MIN(age_share * elapsed, longest_period), least);
}
