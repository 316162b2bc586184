#include "transport/verbs/overflow.h"

#include <stdlib.h>

#include "base/error.h"

enum { REGION_BYTES = LP_FRAME_PAGES * LP_PAGE_BYTES };

_Static_assert(sizeof(struct lp_verbs_address_and_key) == LP_VERBS_ADDRESS_BYTES &&
                   LP_FRAME_MAX_BYTES + LP_VERBS_ADDRESS_BYTES <= REGION_BYTES,
               "the address fits behind the frame");

static void destroy(struct lp_verbs_overflow *overflow)
{
    lp_verbs_region_free(&overflow->region);
    free(overflow);
}

static struct lp_verbs_overflow *create(struct lp_verbs_overflows *overflows)
{
    struct lp_verbs_overflow *overflow = lp_allocate(1, sizeof *overflow);
    if (!overflow)
        return NULL;
    overflow->owner = overflows;
    struct lp_verbs_region *region = &overflow->region;
    if (lp_verbs_region_register(overflows->card, region, REGION_BYTES, overflows->access) !=
        LPCOLL_SUCCESS) {
        destroy(overflow);
        return NULL;
    }
    struct lp_verbs_address_and_key own = {(uintptr_t)region->memory, region->keys->rkey};
    memcpy(region->memory + LP_FRAME_MAX_BYTES, &own, sizeof own);
    return overflow;
}

struct lp_verbs_overflow *lp_verbs_overflow_take(struct lp_verbs_overflows *overflows)
{
    struct lp_verbs_overflow *overflow = overflows->free;
    if (overflow)
        overflows->free = overflow->next_free;
    else
        overflow = create(overflows);
    overflows->in_use += overflow != NULL;
    return overflow;
}

void lp_verbs_overflow_return(struct lp_verbs_overflow **overflow)
{
    if (!*overflow)
        return;
    struct lp_verbs_overflows *owner = (*overflow)->owner;
    (*overflow)->next_free = owner->free;
    owner->free = *overflow;
    owner->in_use--;
    *overflow = NULL;
}

void lp_verbs_overflows_trim(struct lp_verbs_overflows *overflows, int kept)
{
    struct lp_verbs_overflow **rest = &overflows->free;
    for (; *rest && kept > 0; kept--)
        rest = &(*rest)->next_free;
    for (struct lp_verbs_overflow *overflow; (overflow = *rest); destroy(overflow))
        *rest = overflow->next_free;
}
