#include "link/transports.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static bool recall(const char *reason)
{
    if (reason)
        lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s", reason);
    return reason != NULL;
}

/* For the latest error. */
static lpcoll_result remember(const struct lp_transport_set *set, int kind, char **reason)
{
    lpcoll_result code = lp_error_last()->code;
    if (code == LPCOLL_ERROR_ARGUMENT || set->config.size == 1)
        return lp_fail(code, LP_NO_RANK, "transport %s: %s", lp_transports[kind]->name,
                       lpcoll_last_error());
    *reason = strdup(lpcoll_last_error());
    return LPCOLL_SUCCESS;
}

static void forget(char **reason)
{
    free(*reason);
    *reason = NULL;
}

lpcoll_result lp_transport_set_paths(struct lp_transport_set *set, int kind,
                                     const struct lp_paths **paths)
{
    *paths = NULL;
    if (recall(set->unlisted[kind]))
        return LPCOLL_SUCCESS;
    if (set->paths[kind].count == 0 &&
        lp_transports[kind]->list_paths(&set->paths[kind]) != LPCOLL_SUCCESS)
        return remember(set, kind, &set->unlisted[kind]);
    *paths = &set->paths[kind];
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_transport_set_get(struct lp_transport_set *set, int kind, int path, int rails,
                                   struct lp_transport **transport)
{
    struct lp_transport_slot *slot = &set->slots[kind][path];
    *transport = slot->transport;
    slot->trials += slot->transport != NULL;
    if (slot->transport || recall(slot->unavailable))
        return LPCOLL_SUCCESS;
    struct lp_transport_config config = set->config;
    config.rail = path;
    config.rails = rails;
    if (lp_transports[kind]->open(&config, transport) != LPCOLL_SUCCESS)
        return remember(set, kind, &slot->unavailable);
    set->open[set->count++] = slot->transport = *transport;
    slot->trials = 1;
    return LPCOLL_SUCCESS;
}

static struct lp_transport_slot *slot_at(struct lp_transport_set *set, int number)
{
    return &set->slots[number / LP_MOST_RAILS][number % LP_MOST_RAILS];
}

void lp_transport_set_put(struct lp_transport_set *set, const struct lp_transport *transport)
{
    if (!transport || !transport->ops->most_rails)
        return;
    set->count = 0;
    for (int i = 0; i < LP_MOST_OPEN_TRANSPORTS; i++) {
        struct lp_transport_slot *slot = slot_at(set, i);
        if (slot->transport == transport && --slot->trials == 0 && !slot->in_use) {
            slot->transport->ops->close(slot->transport);
            slot->transport = NULL;
        }
        if (slot->transport)
            set->open[set->count++] = slot->transport;
    }
}

void lp_transport_set_use(struct lp_transport_set *set, const struct lp_transport *transport)
{
    for (int i = 0; i < LP_MOST_OPEN_TRANSPORTS; i++)
        slot_at(set, i)->in_use |= slot_at(set, i)->transport == transport;
}

void lp_transport_set_trim(struct lp_transport_set *set)
{
    set->count = 0;
    for (int i = 0; i < LP_MOST_OPEN_TRANSPORTS; i++) {
        struct lp_transport_slot *slot = slot_at(set, i);
        if (slot->in_use) {
            set->open[set->count++] = slot->transport;
        } else if (slot->transport) {
            slot->transport->ops->close(slot->transport);
            slot->transport = NULL;
        }
        forget(&slot->unavailable);
    }
    for (int kind = 0; kind < LP_TRANSPORT_COUNT; kind++) {
        set->paths[kind].count = 0;
        forget(&set->unlisted[kind]);
    }
}

void lp_transport_set_close(struct lp_transport_set *set, bool abandoned)
{
    for (int i = 0; i < set->count; i++)
        set->open[i]->abandoned = abandoned;
    for (int i = 0; i < LP_MOST_OPEN_TRANSPORTS; i++)
        slot_at(set, i)->in_use = false;
    lp_transport_set_trim(set);
}
