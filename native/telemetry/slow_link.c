#include "telemetry/slow_link.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"

static const double least_contrast = 3;
/* A link that is busy for less of the time holds nobody up. */
static const double least_busy_share = 0.25;
/* Less than this may pass in one burst, or be all latency. */
static const double least_bytes = 256 * 1024;

enum { NO_HOST = -1, SEVERAL_HOSTS = -2 };

/* One direction of one host. Both rates are upper bounds, so that doubt blames nobody. */
struct port {
    double bytes;
    double busy;  /* its busiest link's */
    double share; /* the same, less what its sender gave to other links */
    double rate;  /* in bytes a second */
    int ranks;    /* that send */
    int partner;  /* the host at the other end */
};

struct host {
    struct port out, in;
};

static void add_link(struct port *port, const struct lp_link_measure *link, int partner)
{
    bool is_first = port->bytes == 0 && port->busy == 0;
    port->partner = is_first || port->partner == partner ? partner : SEVERAL_HOSTS;
    port->bytes += link->bytes;
    port->busy = LP_MAX(port->busy, link->is_read_late ? 0 : link->busy);
    port->share = LP_MAX(port->share, link->is_read_late ? 0 : link->least_share);
}

/* A sender is as fast as its best link, since the others may be held up at their far ends. */
static double sender_rate(const struct lp_link_measure *links, size_t count)
{
    double most_bytes = 0, rate = 0;
    for (size_t i = 0; i < count; i++)
        most_bytes = LP_MAX(most_bytes, links[i].bytes);
    for (size_t i = 0; i < count; i++) {
        if (links[i].bytes >= most_bytes / 4)
            rate = LP_MAX(rate, links[i].least_share > 0 ? links[i].bytes / links[i].least_share
                                                         : INFINITY);
    }
    return rate;
}

static void sum_by_host(const struct lp_link_measure *links, size_t count, struct host *hosts)
{
    for (size_t first = 0, end = 0; first < count; first = end) {
        for (; end < count && links[end].sender == links[first].sender; end++) {
            add_link(&hosts[links[end].from_host].out, &links[end], links[end].to_host);
            add_link(&hosts[links[end].to_host].in, &links[end], links[end].from_host);
        }
        hosts[links[first].from_host].out.rate += sender_rate(links + first, end - first);
        hosts[links[first].from_host].out.ranks++;
    }
}

struct weighted_rate {
    double rate, bytes;
    int from_host, to_host;
};

static int by_rate(const void *a, const void *b)
{
    double left = ((const struct weighted_rate *)a)->rate;
    double right = ((const struct weighted_rate *)b)->rate;
    return (left > right) - (left < right);
}

static bool touches(const struct weighted_rate *link, int host)
{
    return link->from_host == host || link->to_host == host;
}

/* The median, by bytes, of the links that have nothing to do with a host; NULL if they carried
 * little. */
static const struct weighted_rate *median_without(const struct weighted_rate *sorted, size_t count,
                                                  int host)
{
    double total = 0, passed = 0;
    for (size_t i = 0; i < count; i++)
        total += touches(&sorted[i], host) ? 0 : sorted[i].bytes;
    for (size_t i = 0; i < count && total >= least_bytes; i++) {
        passed += touches(&sorted[i], host) ? 0 : sorted[i].bytes;
        if (passed >= total / 2)
            return &sorted[i];
    }
    return NULL;
}

struct evidence {
    const struct host *hosts;
    const struct weighted_rate *sorted;
    size_t count;
    double seconds;
    bool complete;
};

static bool is_loaded(const struct evidence *evidence, const struct port *port)
{
    return port->bytes >= least_bytes && port->busy >= least_busy_share * evidence->seconds;
}

/* The ranks of a host may share a card or each have one. So of two hosts, only as many ranks are
 * compared as both have. */
static struct lp_slow_link examine(const struct evidence *evidence, int host)
{
    const struct port *out = &evidence->hosts[host].out, *in = &evidence->hosts[host].in;
    struct lp_slow_link found = {true, host, NO_HOST, .rate = INFINITY};
    bool judges_out = is_loaded(evidence, out),
         judges_in = evidence->complete && is_loaded(evidence, in);
    if (!judges_out && !judges_in)
        return found;
    const struct weighted_rate *usual = median_without(evidence->sorted, evidence->count, host);
    if (!usual)
        return found;
    int ranks = LP_MIN(LP_MAX(out->ranks, 1), evidence->hosts[usual->from_host].out.ranks);
    found.usual_rate = 8 * usual->rate * ranks;
    double out_rate = judges_out ? 8 * out->rate : INFINITY;
    double in_rate = judges_in ? 8 * in->bytes / in->share : INFINITY;
    found.sends_slowly = least_contrast * out_rate < found.usual_rate;
    found.receives_slowly = least_contrast * in_rate < found.usual_rate;
    found.rate = LP_MAX(found.sends_slowly ? out_rate : 0, found.receives_slowly ? in_rate : 0);
    return found;
}

/* A slow link makes its far end look slow too, but only where that has no other. */
static int guilt(const struct evidence *evidence, const struct lp_slow_link *found)
{
    const struct host *host = &evidence->hosts[found->host];
    return found->sends_slowly * (host->out.partner == SEVERAL_HOSTS ? 3 : 1) +
           found->receives_slowly * (host->in.partner == SEVERAL_HOSTS ? 3 : 1);
}

static struct lp_slow_link choose(const struct evidence *evidence, int host_count)
{
    struct lp_slow_link worst = {true, .host = NO_HOST, .other_host = NO_HOST};
    int most_guilt = 0;
    for (int host = 0; host < host_count; host++) {
        struct lp_slow_link found = examine(evidence, host);
        int own = guilt(evidence, &found);
        if (own > most_guilt || (own > 0 && own == most_guilt && found.rate < worst.rate)) {
            worst = found;
            most_guilt = own;
        }
    }
    if (most_guilt == 1) {
        const struct host *host = &evidence->hosts[worst.host];
        worst.other_host = worst.sends_slowly ? host->out.partner : worst.host;
        worst.host = worst.sends_slowly ? worst.host : host->in.partner;
        worst.sends_slowly = true;
        worst.receives_slowly = false;
    }
    return worst;
}

struct lp_slow_link lp_slow_link_find(const struct lp_link_measure *links, size_t count,
                                      int host_count, double seconds, bool complete)
{
    struct lp_slow_link found = {.host = NO_HOST, .other_host = NO_HOST};
    struct host *hosts = calloc((size_t)host_count, sizeof *hosts);
    struct weighted_rate *sorted = calloc(count + 1, sizeof *sorted);
    double bytes = 0;
    for (size_t i = 0; sorted && i < count; i++) {
        const struct lp_link_measure *link = &links[i];
        /* Bytes that were never seen on their way have passed between two samples. */
        double rate = link->bytes / LP_MAX(link->most_share, 1e-4);
        sorted[i] = (struct weighted_rate){rate, link->bytes, link->from_host, link->to_host};
        bytes += link->bytes;
    }
    if (hosts && sorted && bytes >= 2 * least_bytes * host_count) {
        qsort(sorted, count, sizeof *sorted, by_rate);
        sum_by_host(links, count, hosts);
        found = choose(&(struct evidence){hosts, sorted, count, seconds, complete}, host_count);
    }
    free(hosts);
    free(sorted);
    return found;
}
