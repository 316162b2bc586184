#include "base/network.h"

#include <ctype.h>
#include <stdio.h>

#include "base/error.h"
#include "base/text.h"

static const struct lp_network usual = {.bits_per_second = 25e9, .round_trip = 20e-6};
static const double slowest = 1e3, fastest = 1e14, farthest = 100;

struct unit {
    const char *name;
    double size;
};

/* As tc spells them, in any case. */
static const struct unit rates[] = {
    {"kbit", 1e3}, {"mbit", 1e6}, {"gbit", 1e9}, {"tbit", 1e12}, {0}};
/* These only in this case: tc's "gbps" means gigabytes, as "GBps" and "GB/s" do. */
static const struct unit cased_rates[] = {{"Kbps", 1e3},  {"Mbps", 1e6},  {"Gbps", 1e9},
                                          {"Tbps", 1e12}, {"Kb/s", 1e3},  {"Mb/s", 1e6},
                                          {"Gb/s", 1e9},  {"Tb/s", 1e12}, {0}};
static const struct unit nanoseconds[] = {{"us", 1e3}, {"ms", 1e6}, {"s", 1e9}, {0}};
/* Each before those that it starts with. */
static const struct unit durations[] = {{"ms", 1e-3}, {"seconds", 1},  {"sec", 1},
                                        {"s", 1},     {"minutes", 60}, {"min", 60},
                                        {"m", 60},    {"h", 3600},     {0}};

/* The functions below move *text past what they read, and past the white space before it. */

/* `word` is in lower case, unless it is `cased`. */
static bool skip(const char **text, const char *word, bool cased)
{
    const char *next = lp_text_skip_space(*text);
    for (; *word; word++, next++)
        if ((cased ? *next : lp_text_lower(*next)) != *word)
            return false;
    *text = next;
    return true;
}

/* Returns the unit's size, or 0 if there is none. */
static double read_unit(const char **text, const struct unit *units, bool cased)
{
    while (units->name && !skip(text, units->name, cased))
        units++;
    return units->size;
}

/* Kept as a fraction, so that a quantity is rounded once and equal ones compare equal. */
struct decimal {
    double digits, divisor;
};

/* Not strtod, which reads "2.5" by the program's locale. */
static bool read_decimal(const char **text, struct decimal *number)
{
    const char *next = lp_text_skip_space(*text);
    if (!isdigit((unsigned char)*next))
        return false;
    *number = (struct decimal){0, 1};
    for (; isdigit((unsigned char)*next); next++)
        number->digits = 10 * number->digits + (*next - '0');
    for (next += *next == '.'; isdigit((unsigned char)*next); next++) {
        number->digits = 10 * number->digits + (*next - '0');
        number->divisor *= 10;
    }
    *text = next;
    return true;
}

static bool read_rate(const char **text, double *bits_per_second)
{
    struct decimal number;
    if (!read_decimal(text, &number))
        return false;
    double unit = read_unit(text, rates, false);
    if (unit > 0) {
        skip(text, "s", false);
        skip(text, "/s", false);
    } else {
        unit = read_unit(text, cased_rates, true);
    }
    *bits_per_second = number.digits * unit / number.divisor;
    return unit > 0;
}

static bool read_time(const char **text, double *seconds)
{
    struct decimal number;
    if (!read_decimal(text, &number))
        return false;
    double unit = read_unit(text, nanoseconds, false);
    *seconds = number.digits * unit / number.divisor / 1e9;
    return unit > 0;
}

bool lp_duration_parse(const char *text, double *seconds)
{
    struct decimal number;
    if (!read_decimal(&text, &number))
        return false;
    double unit = read_unit(&text, durations, false);
    *seconds = number.digits * (unit > 0 ? unit : 1) / number.divisor;
    return !*lp_text_skip_space(text);
}

lpcoll_result lp_network_parse(const char *text, struct lp_network *network)
{
    *network = usual;
    if (!text)
        return LPCOLL_SUCCESS;
    network->declared = true;
    const char *next = text;
    bool valid = read_rate(&next, &network->bits_per_second);
    if (valid && skip(&next, ":", false))
        valid = read_time(&next, &network->round_trip);
    if (!valid || *lp_text_skip_space(next))
        return lp_fail_argument(
            "cannot read the link \"%.40s\"; give a rate in kbit, mbit, gbit or tbit (never in "
            "bytes), and perhaps a round trip in us, ms or s: 200mbit:100ms",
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
