#include "engine/window.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include "base/util.h"

/* The kernel's figure, which has no wait for a busy process in it. 0 if there is none. */
static double round_trip_of(int fd)
{
    struct tcp_info info = {0};
    socklen_t bytes = sizeof info;
    if (fd < 0 || getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &bytes) != 0 ||
        info.tcpi_min_rtt == UINT32_MAX)
        return 0;
    return 1e-6 * LP_MIN(info.tcpi_min_rtt, INT32_MAX / 2);
}

double lp_longest_round_trip(struct lp_monitor *monitor, int size)
{
    double longest = 0;
    for (int peer = 0; peer < size; peer++) {
        double round_trip = round_trip_of(lp_monitor_socket(monitor, peer, LP_DATA_CHANNEL));
        longest = LP_MAX(longest, round_trip);
    }
    return longest;
}

size_t lp_window_bytes(const struct lp_network *network, double measured_round_trip,
                       double found_rate)
{
    /* Connections that share a link take uneven turns, and queue behind each other. The rate that
     * stands in for an undeclared one is generous already. */
    enum { SLACK = 4 };
    double rate = network->declared ? SLACK * network->bits_per_second : network->bits_per_second;
    if (!network->declared && found_rate > network->bits_per_second)
        rate = SLACK * found_rate;
    double in_flight = rate / 8 * LP_MAX(network->round_trip, measured_round_trip);
    return (size_t)LP_MIN(LP_MAX(in_flight, LP_NARROWEST_WINDOW), LP_WIDEST_WINDOW);
}
