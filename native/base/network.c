#include "base/network.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"

static const struct lp_network usual = {.bits_per_second = 25e9, .round_trip = 20e-6};
static const double slowest = 1e3, fastest = 1e14, farthest = 100;

struct unit {
    const char *name;
    double size;
};

/* As tc spells them. Its "mbps" means megabytes, and most people's megabits, so neither is here. */
static const struct unit rates[] = {
    {"kbit", 1e3}, {"mbit", 1e6}, {"gbit", 1e9}, {"tbit", 1e12}, {0}};
static const struct unit nanoseconds[] = {{"us", 1e3}, {"ms", 1e6}, {"s", 1e9}, {0}};

/* Moves *text past a number and its unit. Not strtod, which reads "2.5" by the program's locale. */
static bool read_quantity(const char **text, const struct unit *units, double *quantity)
{
    const char *next = *text;
    double digits = 0;
    double divisor = 1;
    for (; isdigit((unsigned char)*next); next++)
        digits = 10 * digits + (*next - '0');
    if (next == *text)
        return false;
    for (next += *next == '.'; isdigit((unsigned char)*next); next++) {
        digits = 10 * digits + (*next - '0');
        divisor *= 10;
    }
    for (; units->name; units++) {
        if (strncasecmp(next, units->name, strlen(units->name)) == 0) {
            *text = next + strlen(units->name);
            *quantity = digits * units->size / divisor;
            return true;
        }
    }
    return false;
}

lpcoll_result lp_network_parse(const char *text, struct lp_network *network)
{
    *network = usual;
    if (!text)
        return LPCOLL_SUCCESS;
    network->declared = true;
    const char *next = text;
    bool valid = read_quantity(&next, rates, &network->bits_per_second);
    if (valid && *next == ':') {
        next++;
        valid = read_quantity(&next, nanoseconds, &network->round_trip);
        network->round_trip /= 1e9;
    }
    if (!valid || *next)
        return lp_fail_argument(
            "cannot read the link \"%.40s\"; give a rate in kbit, mbit, gbit or "
            "tbit, and perhaps a round trip in us, ms or s: 200mbit:100ms",
            text);
    if (!(network->bits_per_second >= slowest && network->bits_per_second <= fastest &&
          network->round_trip <= farthest))
        return lp_fail_argument("the link \"%.40s\" is out of range; give 1kbit to 100tbit, and a "
                                "round trip of at most 100s",
                                text);
    return LPCOLL_SUCCESS;
}

void lp_network_format(const struct lp_network *network, char *text, size_t bytes)
{
    if (network->declared)
        snprintf(text, bytes, "%.15gmbit:%.15gms", network->bits_per_second / 1e6,
                 network->round_trip * 1e3);
    else
        snprintf(text, bytes, "none");
}
