#include "link/transports.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

lpcoll_result lp_transport_set_get(struct lp_transport_set *set, int kind,
                                   struct lp_transport **transport)
{
    const struct lp_transport_ops *ops = lp_transports[kind];
    *transport = NULL;
    for (int i = 0; i < set->count; i++) {
        if (set->open[i]->ops == ops) {
            *transport = set->open[i];
            return LPCOLL_SUCCESS;
        }
    }
    if (set->unavailable[kind]) {
        lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s", set->unavailable[kind]);
        return LPCOLL_SUCCESS;
    }
    lpcoll_result opened = ops->open(&set->config, &set->open[set->count]);
    if (opened == LPCOLL_SUCCESS)
        *transport = set->open[set->count++];
    else if (opened == LPCOLL_ERROR_ARGUMENT || set->config.size == 1)
        return lp_fail(opened, LP_NO_RANK, "transport %s: %s", ops->name, lpcoll_last_error());
    else
        set->unavailable[kind] = strdup(lpcoll_last_error());
    return LPCOLL_SUCCESS;
}

void lp_transport_set_keep(struct lp_transport_set *set, unsigned kinds)
{
    int kept = 0;
    for (int i = 0; i < set->count; i++) {
        struct lp_transport *transport = set->open[i];
        if (kinds & 1U << lp_transport_find(transport->ops->name))
            set->open[kept++] = transport;
        else
            transport->ops->close(transport);
    }
    set->count = kept;
    for (int kind = 0; kind < LP_TRANSPORT_COUNT; kind++) {
        free(set->unavailable[kind]);
        set->unavailable[kind] = NULL;
    }
}
