#include "report.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>

#include "job.h"

enum { SUMS, DOUBLE_SUMS, NON_FINITE_RESULTS, BYTES_SENT, EXACT_BYTES, TOTALS };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static double totals[TOTALS];
static double largest_error;

void lp_report_count(const lpcoll_stats *stats, bool is_double, bool is_first_rank)
{
    double exact_bits = is_double ? 64 : 32;
    double ratio = stats->bits_per_value > 0 ? exact_bits / stats->bits_per_value : 1;
    pthread_mutex_lock(&lock);
    totals[SUMS] += is_first_rank;
    totals[DOUBLE_SUMS] += is_first_rank && is_double;
    totals[BYTES_SENT] += (double)stats->bytes_sent;
    totals[EXACT_BYTES] += (double)stats->bytes_sent * ratio;
    totals[NON_FINITE_RESULTS] +=
        isnan(stats->relative_error) && !is_double && !lp_job.settings.keeps_any_value;
    if (isfinite(stats->relative_error))
        largest_error = fmax(largest_error, stats->relative_error);
    pthread_mutex_unlock(&lock);
}

void lp_report_print(void)
{
    double all[TOTALS] = {0};
    double error = 0;
    lp_mpi.Reduce(totals, all, TOTALS, lp_mpi.type_double, lp_mpi.op_sum, 0, lp_job.world);
    lp_mpi.Reduce(&largest_error, &error, 1, lp_mpi.type_double, lp_mpi.op_max, 0, lp_job.world);
    if (lp_job.rank != 0)
        return;
    if (all[SUMS] == 0) {
        lp_say("took no MPI call; it takes only sums of %" PRId64
               " or more floating-point values among two or more ranks",
               lp_job.settings.min_values);
        return;
    }
    const double mib = 1 << 20;
    lp_say("took %.0f MPI %s (%.0f in double precision), and sent %.2f MiB in place of %.2f MiB; "
           "the largest relative error was about %.1e",
           all[SUMS], all[SUMS] == 1 ? "sum" : "sums", all[DOUBLE_SUMS], all[BYTES_SENT] / mib,
           all[EXACT_BYTES] / mib, error);
    if (all[NON_FINITE_RESULTS] > 0)
        lp_say("that error leaves out sums with an Inf or a NaN, each of which may have spoiled "
               "the other values of its block");
}
