/* The judges of late ranks and slow links, on jobs that the test makes up: larger, longer and more
 * varied than two cores can run. */
#include <math.h>

#include "base/util.h"
#include "check.h"
#include "telemetry/late_rank.h"
#include "telemetry/slow_link.h"

enum { MOST_RANKS = 64, NOBODY = -1 };

static double uniform(void)
{
    static uint64_t count;
    return (double)(lp_hash(1, ++count) >> 11) * 0x1p-53;
}

/* ---- Late ranks ---- */

struct job {
    int size, first_late, late_count;
    double work, noise, delay; /* a step takes work * (1 +- noise), and the late ranks' longer */
    double early;              /* the late ranks leave each call so much before the others */
};

/* One call for each survey. Returns after how many somebody was named, or 0. */
static int run_job(struct job job, int surveys, struct lp_late_rank *found)
{
    static struct lp_report reports[MOST_RANKS];
    struct lp_late_ranks late;
    CHECK_OK(lp_late_ranks_init(&late, job.size, false));
    for (int rank = 0; rank < job.size; rank++) /* each with a clock of its own */
        reports[rank] = (struct lp_report){.rank = rank, .clock = {-1e5 * rank, 1e-4}};
    double now = 0;
    int survey = 0;
    for (found->rank = NOBODY; found->rank == NOBODY && survey < surveys;) {
        double own[MOST_RANKS], longest = 0;
        for (int rank = 0; rank < job.size; rank++) {
            bool is_late = rank >= job.first_late && rank < job.first_late + job.late_count;
            own[rank] = job.work * (1 + job.noise * (2 * uniform() - 1)) + is_late * job.delay;
            longest = LP_MAX(longest, own[rank]);
        }
        double end = now + longest + job.early;
        for (int rank = 0; rank < job.size; rank++) {
            struct lp_time_totals *totals = &reports[rank].totals;
            double early = rank == job.first_late ? job.early : 0;
            totals->arrivals += (uint64_t)(1e9 * (now + own[rank] + 1e5 * rank));
            totals->away = totals->own += own[rank] + early;
            totals->waited += end - early - now - own[rank];
            totals->elapsed = end;
            reports[rank].call++;
        }
        now = end;
        survey++;
        *found = lp_late_ranks_judge(&late, reports);
    }
    lp_late_ranks_free(&late);
    return found->rank == NOBODY ? 0 : survey;
}

static void test_late_ranks(int size)
{
    struct lp_late_rank found;
    int surveys = run_job((struct job){size, size - 1, 1, 0.2, 0.05, 0.05, 0}, 100, &found);
    CHECK(found.rank == size - 1 && surveys <= 20 && found.others == 0, "%d after %d", found.rank,
          surveys);
    double delay = found.lateness.seconds / (double)found.lateness.calls;
    CHECK(fabs(delay - 0.05) < 0.01, "%g", delay);

    surveys = run_job((struct job){size, 0, 1, 0.01, 0.05, 1.5, 0}, 100, &found);
    CHECK(found.rank == 0 && surveys <= 5, "%d after %d", found.rank, surveys);

    CHECK(!run_job((struct job){size, 0, 0, 0.2, 0.5, 0, 0}, 3000, &found), "noise");
    CHECK(!run_job((struct job){size, 1, 1, 1, 0, 0.05, 0}, 100, &found), "5%% slower");
    CHECK(!run_job((struct job){size, 0, 1, 0.01, 0, 0, 0.1}, 100, &found),
          "a root that leaves early");
}

/* ---- Slow links ---- */

static struct lp_link_measure links[MOST_RANKS * MOST_RANKS];
static size_t link_count;

/* It shares its sender's card with `fan_out` - 1 others. */
static void add(int sender, int ranks_per_host, int to_host, double rate, int fan_out)
{
    double bytes = 8e6, busy = 8 * bytes / rate;
    links[link_count++] =
        (struct lp_link_measure){sender, sender / ranks_per_host, to_host,       false, bytes,
                                 busy,   busy / fan_out,          busy / fan_out};
}

static struct lp_slow_link judge(int hosts, bool complete)
{
    double seconds = 0;
    for (size_t i = 0; i < link_count; i++)
        seconds = LP_MAX(seconds, links[i].busy);
    struct lp_slow_link found = lp_slow_link_find(links, link_count, hosts, seconds, complete);
    link_count = 0;
    CHECK(found.is_judged, "too few samples");
    return found;
}

static struct lp_slow_link ring(int ranks_per_host, double out_of_3, double into_3)
{
    for (int rank = 0; rank < 8 * ranks_per_host; rank++) {
        int host = rank / ranks_per_host;
        double rate = host == 3 ? out_of_3 : host == 2 ? into_3 : 1e9;
        add(rank, ranks_per_host, (host + 1) % 8, rate / ranks_per_host, 1);
    }
    return judge(8, true);
}

/* All ranks send to all, unless `only_to` is a host. */
static struct lp_slow_link all_to(int only_to, double into_3, bool complete)
{
    for (int from = 0; from < 8; from++) {
        for (int to = 0; to < 8; to++) {
            if (to != from && (only_to == NOBODY || to == only_to))
                add(from, 1, to, (to == 3 ? into_3 : 1e9) / 7,
                    only_to == NOBODY && (to != 3 || into_3 == 1e9) ? 7 : 1);
        }
    }
    return judge(8, complete);
}

/* The root's own link is what each of its receivers gets a seventh of. */
static struct lp_slow_link scatter(void)
{
    for (int to = 1; to < 8; to++)
        add(0, 1, to, 1e9 / 7, 7);
    return judge(8, true);
}

/* Four ranks share the card of host 0, and the other hosts have one each. */
static struct lp_slow_link uneven_hosts(void)
{
    for (int rank = 0; rank < 4; rank++)
        add(rank, 4, rank + 1, 1e9 / 4, 1);
    for (int host = 1; host <= 4; host++)
        add(4 * host, 4, host % 4 + 1, 1e9, 1);
    return judge(5, true);
}

static void test_slow_links(void)
{
    CHECK(uneven_hosts().host == NOBODY, "a host with more ranks");
    CHECK(scatter().host == NOBODY, "a root that sends to all");
    for (int ranks_per_host = 1; ranks_per_host <= 8; ranks_per_host *= 8) {
        CHECK(ring(ranks_per_host, 1e9, 1e9).host == NOBODY, "equal");
        CHECK(ring(ranks_per_host, 0.5e9, 0.5e9).host == NOBODY, "half");
        struct lp_slow_link both = ring(ranks_per_host, 1e8, 1e8);
        CHECK(both.host == 3 && both.other_host == NOBODY, "%d, %d", both.host, both.other_host);
        CHECK(fabs(both.rate - 1e8) < 1e6 && fabs(both.usual_rate - 1e9) < 1e7, "%g", both.rate);
        struct lp_slow_link one = ring(ranks_per_host, 1e8, 1e9);
        CHECK(one.host == 3 && one.other_host == 4, "%d, %d", one.host, one.other_host);
    }
    CHECK(all_to(NOBODY, 1e9, true).host == NOBODY, "equal");
    CHECK(all_to(3, 1e9, true).host == NOBODY, "a root that all send to");
    struct lp_slow_link in = all_to(NOBODY, 1e8, true);
    CHECK(in.host == 3 && in.receives_slowly && !in.sends_slowly, "%d", in.host);
    CHECK(all_to(NOBODY, 1e8, false).host == NOBODY, "some links were left out");
}

int main(void)
{
    for (int size = 2; size <= MOST_RANKS; size *= 2)
        test_late_ranks(size);
    test_slow_links();
    return 0;
}
