/* Of a peer's interfaces that are otherwise alike, the faster is tried first. */
#include <arpa/inet.h>
#include <string.h>

#include "base/util.h"
#include "bootstrap/address.h"
#include "check.h"

struct interface {
    const char *name;
    int gigabits; /* 0 if unknown */
    uint8_t flags;
};

/* Interface i of host `host` is 10.0.i.host. */
static struct lp_addresses make_host(uint8_t host, const struct interface interfaces[3])
{
    struct lp_addresses addresses = {.count = 3};
    for (uint8_t i = 0; i < 3; i++) {
        struct lp_address *address = &addresses.at[i];
        *address = (struct lp_address){
            .bytes = {10, 0, i, host},
            .family = AF_INET,
            .speed = (uint16_t)(1000 * interfaces[i].gigabits / LP_SPEED_MEGABITS),
            .prefix_bits = 24,
            .flags = interfaces[i].flags,
        };
        snprintf(address->interface_name, sizeof address->interface_name, "%s", interfaces[i].name);
    }
    return addresses;
}

int main(void)
{
    static const struct {
        struct interface interfaces[3];
        const char *first;
    } cases[] = {
        {{{"eno1", 1, 0}, {"ens2", 25, 0}, {"ens3", 100, 0}}, "ens3"},
        {{{"eno1", 1, 0}, {"ens2", 100, 0}, {"ens3", 100, 0}}, "ens2"},
        {{{"eth0", 0, 0}, {"ens2", 25, 0}, {"ens3", 10, 0}}, "eth0"},
        {{{"docker0", 10, LP_VIRTUAL}, {"eno1", 1, 0}, {"eno2", 1, 0}}, "eno1"},
        {{{"eno1", 1, LP_LISTED}, {"ens2", 25, LP_LISTED}, {"ens3", 100, LP_LISTED}}, "eno1"},
    };
    for (size_t i = 0; i < LP_LENGTH(cases); i++) {
        struct lp_addresses mine = make_host(1, cases[i].interfaces);
        struct lp_addresses theirs = make_host(2, cases[i].interfaces);
        struct lp_addresses ranked;
        lp_addresses_rank(&mine, &theirs, false, LP_PREFER_INFINIBAND, &ranked);
        CHECK(ranked.count == 3 && strcmp(ranked.at[0].interface_name, cases[i].first) == 0,
              "case %zu starts with %s", i, ranked.at[0].interface_name);
    }
    return EXIT_SUCCESS;
}
