#include "telemetry/late_rank.h"

#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"

/* Less is what healthy processors and GPUs differ by. */
static const double least_share = 0.1, least_seconds = 0.01;
/* Of jobs whose ranks take turns at being last, under one in 2^10 ever raises a false alarm. */
static const double least_evidence = 10;
/* For a rank that is away so many times as long as the others. */
static const double plain_factor = 4, plain_evidence = 4;

static const double most_drift = 0.5e-3; /* since a clock's offset was found */

enum { LEAST_TIMES = 4 };

lpcoll_result lp_late_ranks_init(struct lp_late_ranks *late, int size, bool is_crowded)
{
    *late = (struct lp_late_ranks){size, .is_crowded = is_crowded};
    late->of = lp_allocate((size_t)size, sizeof *late->of);
    late->scratch = lp_allocate((size_t)size, sizeof *late->scratch);
    return late->of && late->scratch ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

void lp_late_ranks_free(struct lp_late_ranks *late)
{
    free(late->of);
    free(late->scratch);
    *late = (struct lp_late_ranks){0};
}

/* A rank's seconds since the survey before. */
struct change {
    double elapsed, away, own, waited;
    double soonest, latest; /* bounds on the sum of its arrivals, less that of rank 0 */
};

static uint64_t arrivals_of(const struct lp_late_ranks *late, const struct lp_report *report)
{
    return report->totals.arrivals - late->of[report->rank].totals.arrivals;
}

static struct change change_of(const struct lp_late_ranks *late, const struct lp_report *report)
{
    const struct lp_time_totals *now = &report->totals, *then = &late->of[report->rank].totals;
    uint64_t calls = report->call - late->call;
    uint64_t offsets = calls * (uint64_t)llround(1e9 * report->clock.seconds);
    double arrivals =
        1e-9 * (double)(int64_t)(arrivals_of(late, report) + offsets - late->first_arrivals);
    double doubt = (double)calls * (report->clock.uncertainty + most_drift);
    return (struct change){
        now->elapsed - then->elapsed, now->away - then->away, now->own - then->own,
        now->waited - then->waited,   arrivals - doubt,       arrivals + doubt};
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Of two in the middle, it takes the one of a rank that was in time. */
static struct change median_change(struct lp_late_ranks *late, const struct lp_report *reports)
{
    double medians[5];
    for (size_t field = 0; field < LP_LENGTH(medians); field++) {
        for (int i = 0; i < late->size; i++) {
            struct change each = change_of(late, &reports[i]);
            late->scratch[i] =
                (double[]){each.elapsed, each.away, each.own, -each.waited, each.soonest}[field];
        }
        qsort(late->scratch, (size_t)late->size, sizeof *late->scratch, by_value);
        medians[field] = late->scratch[(late->size - 1) / 2];
    }
    return (struct change){medians[0], medians[1], medians[2], -medians[3], .soonest = medians[4]};
}

/* For how long a rank has kept the usual one waiting. */
static double excess_of(const struct lp_late_ranks *late, struct change own, struct change usual)
{
    double excess = LP_MIN(own.away - usual.away, own.own - usual.own);
    excess = LP_MIN(excess, LP_MIN(own.latest - usual.soonest, usual.waited));
    bool matters = excess >= LP_MAX(least_seconds, least_share * usual.elapsed);
    return matters && (!late->is_crowded || own.own >= 2 * usual.own) ? excess : 0;
}

/* Returns how many ranks are among the latest. The others' excess is 0. */
static int find_latest(struct lp_late_ranks *late, const struct lp_report *reports,
                       struct change usual)
{
    double most = 0;
    for (int i = 0; i < late->size; i++) {
        late->of[reports[i].rank].excess = excess_of(late, change_of(late, &reports[i]), usual);
        most = LP_MAX(most, late->of[reports[i].rank].excess);
    }
    int count = 0;
    for (struct lp_rank_times *rank = late->of; rank < late->of + late->size; rank++) {
        rank->excess = rank->excess >= most / 2 ? rank->excess : 0;
        count += rank->excess > 0;
    }
    return count;
}

/* A step may have many calls, and be late in one. So a survey in which nobody is late ends nothing,
 * until the share of the time has become small. */
static void update(struct lp_late_ranks *late, const struct lp_report *report, struct change usual,
                   int latest_count)
{
    struct lp_rank_times *rank = &late->of[report->rank];
    struct lp_lateness *lateness = &rank->lateness;
    lateness->elapsed += usual.elapsed;
    lateness->calls += report->call - late->call;
    if (rank->excess > 0) {
        double evidence = log2((double)late->size / latest_count);
        bool is_plain = change_of(late, report).own >= plain_factor * usual.own;
        lateness->evidence += is_plain ? LP_MAX(evidence, plain_evidence) : evidence;
        lateness->seconds += rank->excess;
        lateness->times++;
    }
    if ((latest_count > 0 && rank->excess == 0) ||
        lateness->seconds < least_share * lateness->elapsed)
        *lateness = (struct lp_lateness){0};
    rank->totals = report->totals;
}

static struct lp_late_rank name_latest(struct lp_late_ranks *late)
{
    /* Chance has more tries with every rank and every survey. */
    double enough_evidence = least_evidence + log2(late->size) + 2 * log2(late->surveys);
    struct lp_late_rank found = {.rank = LP_NO_RANK};
    for (int rank = 0; rank < late->size; rank++) {
        const struct lp_lateness *lateness = &late->of[rank].lateness;
        if (late->of[rank].was_named || lateness->times < LEAST_TIMES ||
            lateness->evidence < enough_evidence)
            continue;
        late->of[rank].was_named = true;
        found.others += found.rank != LP_NO_RANK;
        if (lateness->seconds > found.lateness.seconds) {
            found.rank = rank;
            found.lateness = *lateness;
        }
    }
    return found;
}

struct lp_late_rank lp_late_ranks_judge(struct lp_late_ranks *late, const struct lp_report *reports)
{
    for (int i = 0; i < late->size; i++) {
        if (!(reports[i].totals.elapsed > 0)) /* the next survey will cover this one's time too */
            return (struct lp_late_rank){.rank = LP_NO_RANK};
        if (reports[i].rank == 0)
            late->first_arrivals = arrivals_of(late, &reports[i]);
    }
    struct change usual = median_change(late, reports);
    int latest_count = find_latest(late, reports, usual);
    for (int i = 0; i < late->size; i++)
        update(late, &reports[i], usual, latest_count);
    late->call = reports->call;
    late->surveys++;
    return name_latest(late);
}
