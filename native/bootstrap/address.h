/* IP addresses: this host's own, and the order in which to try a peer's. */
#ifndef LP_BOOTSTRAP_ADDRESS_H
#define LP_BOOTSTRAP_ADDRESS_H

#include <net/if.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/socket.h>

#include "transport/transport.h"

enum { LP_MAX_ADDRESSES = 16, LP_ADDRESS_TEXT_BYTES = 64, LP_SPEED_MEGABITS = 100 };

enum lp_address_flag {
    LP_LOOPBACK = 1,
    LP_INFINIBAND = 2,
    LP_VIRTUAL = 4, /* a bridge for containers or the like, which other hosts seldom reach */
    LP_LINK_LOCAL = 8,
    LP_ADVERTISED = 16, /* given by the user, and perhaps on no interface of the host */
    LP_LISTED = 32,     /* chosen by the user, whose order then counts for more than speed */
};

/* Plain data that ranks exchange. */
struct lp_address {
    uint8_t bytes[16];
    uint32_t interface_index;
    uint16_t family; /* AF_INET or AF_INET6 */
    uint16_t port;
    uint16_t speed; /* of its interface, in LP_SPEED_MEGABITS a second; 0 if unknown */
    uint8_t prefix_bits;
    uint8_t flags;
    char interface_name[IF_NAMESIZE];
};

static inline uint32_t lp_address_megabits(const struct lp_address *address)
{
    return (uint32_t)address->speed * LP_SPEED_MEGABITS;
}

struct lp_addresses {
    uint32_t count;
    struct lp_address at[LP_MAX_ADDRESSES];
};

/* The addresses of the interfaces that are up, the most promising first. `selection` is NULL, or
 * interface names and CIDR ranges with commas between them. */
lpcoll_result lp_addresses_local(const char *selection, enum lp_fabric fabric,
                                 struct lp_addresses *addresses);

/* Those of `theirs` that are worth dialling from here, in order. `same_stack` says that both ranks
 * are in one network namespace. */
void lp_addresses_rank(const struct lp_addresses *mine, const struct lp_addresses *theirs,
                       bool same_stack, enum lp_fabric fabric, struct lp_addresses *ranked);

/* Inserts before `position`; when the list is full, its last address drops out. */
void lp_addresses_insert(struct lp_addresses *addresses, uint32_t position,
                         const struct lp_address *address);

/* The entry for the local end of a connected socket, or NULL. */
const struct lp_address *lp_addresses_find_socket(const struct lp_addresses *addresses, int fd);

/* "host", "host:port" or "[IPv6]:port". The port is 0 if there is none. */
lpcoll_result lp_address_parse_advertised(const char *text, struct lp_address *address);

uint64_t lp_address_hash_subnet(const struct lp_address *address);

/* Without its port. False unless `socket` is one of IPv4 or IPv6. */
bool lp_address_from_socket(const struct sockaddr *socket, struct lp_address *address);
socklen_t lp_address_to_socket(const struct lp_address *address, struct sockaddr_storage *socket);
void lp_address_format(const struct lp_address *address, char text[LP_ADDRESS_TEXT_BYTES]);

/* Lines for a person. */
void lp_addresses_describe(FILE *report);

#endif
