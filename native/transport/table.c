#include "transport/table.h"

#include <string.h>

#include "base/error.h"
#include "base/util.h"

const struct lp_transport_row lp_transports[LP_TRANSPORT_COUNT] = {
    {&lp_transport_shm, false},
    {&lp_transport_verbs, true},
    {&lp_transport_ipoib, false},
    {&lp_transport_tcp, false},
};

lpcoll_result lp_transport_check_name(const char *name)
{
    bool known = strcmp(name, "auto") == 0;
    for (int i = 0; i < LP_TRANSPORT_COUNT; i++)
        known |= strcmp(name, lp_transports[i].ops->name) == 0;
    if (known)
        return LPCOLL_SUCCESS;
    lp_fail_argument("unknown transport \"%.40s\"; use auto", name);
    for (int i = 0; i < LP_TRANSPORT_COUNT; i++)
        lp_fail_argument("%s, %s", lpcoll_last_error(), lp_transports[i].ops->name);
    return LPCOLL_ERROR_ARGUMENT;
}

static char joined_names[1 << LP_TRANSPORT_COUNT][8 * LP_TRANSPORT_COUNT] = {"none"};

__attribute__((constructor)) static void join_names(void)
{
    for (unsigned kinds = 1; kinds < LP_LENGTH(joined_names); kinds++) {
        char joined[sizeof joined_names[0]];
        unsigned others = kinds & (kinds - 1);
        if (snprintf(joined, sizeof joined, "%s%s%s", lp_transports[__builtin_ctz(kinds)].ops->name,
                     others ? "+" : "", others ? joined_names[others] : "") > 0)
            memcpy(joined_names[kinds], joined, sizeof joined);
    }
}

const char *lp_transport_names(unsigned kinds)
{
    return joined_names[kinds];
}

void lp_transports_describe(FILE *report)
{
    for (int i = 0; i < LP_TRANSPORT_COUNT; i++) {
        if (lp_transports[i].ops->describe) {
            fprintf(report, "[%s]\n", lp_transports[i].ops->name);
            lp_transports[i].ops->describe(report);
        }
    }
}
