/* Rates and times as the user gives them, such as those of the link between two hosts. */
#ifndef LP_BASE_NETWORK_H
#define LP_BASE_NETWORK_H

#include <stdbool.h>

#include "lpcoll.h"

/* The bytes that a rank may have in flight: see engine/window.h. */
enum { LP_NARROWEST_WINDOW = 512 * 1024, LP_WIDEST_WINDOW = 16 * 1024 * 1024 };

struct lp_network {
    double bits_per_second; /* of one host's port, each way */
    double round_trip;      /* seconds */
    bool declared;
};

/* Reads "RATE" or "RATE:ROUND_TRIP", such as "200mbit:100ms" or "1 Gbit/s". What is left out, or
 * all if `text` is NULL, is that of a data centre's Ethernet. */
lpcoll_result lp_network_parse(const char *text, struct lp_network *network);

/* Reads a time such as "30", "2.5s" or "2 min". A plain number is seconds. */
bool lp_duration_parse(const char *text, double *seconds);

/* As it would be declared, or "none". */
void lp_network_format(const struct lp_network *network, char *text, size_t bytes);

#endif
