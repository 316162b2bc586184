#include "transport/table.h"

#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "base/util.h"

#define ADDRESS(ops) &(ops),
const struct lp_transport_ops *const lp_transports[] = {LP_TRANSPORT_TABLE(ADDRESS)};

int lp_transport_find(const char *name)
{
    for (int kind = 0; kind < LP_TRANSPORT_COUNT; kind++) {
        if (lp_text_is(name, lp_transports[kind]->name))
            return kind;
    }
    return LP_ANY_TRANSPORT;
}

lpcoll_result lp_transport_check_name(const char *name)
{
    if (lp_text_is(name, "auto") || lp_transport_find(name) != LP_ANY_TRANSPORT)
        return LPCOLL_SUCCESS;
    lp_fail_argument("unknown transport \"%.40s\"; use auto", name);
    for (int kind = 0; kind < LP_TRANSPORT_COUNT; kind++)
        lp_fail_argument("%s, %s", lpcoll_last_error(), lp_transports[kind]->name);
    return lp_fail_argument("%s (process_group is only for lpcoll.torch.compress and HookState)",
                            lpcoll_last_error());
}

lpcoll_result lp_transport_check_key(int kind, const struct lp_key *key)
{
    if (kind == LP_ANY_TRANSPORT || !key->is_set || !lp_transports[kind]->bypasses_tls)
        return LPCOLL_SUCCESS;
    return lp_fail_argument("transport %s cannot be encrypted, and there is a key (key= or "
                            "LPCOLL_KEY)",
                            lp_transports[kind]->name);
}

/* Joined when the library loads, since every call's statistics point to one. */
static char joined_names[1 << LP_TRANSPORT_COUNT][LP_TRANSPORT_COUNT * LP_TRANSPORT_NAME_BYTES];

__attribute__((constructor)) static void join_names(void)
{
    for (unsigned kinds = 1; kinds < LP_LENGTH(joined_names); kinds++) {
        char *end = joined_names[kinds];
        for (int kind = 0; kind < LP_TRANSPORT_COUNT; kind++) {
            if (kinds & 1U << kind)
                end = stpcpy(stpcpy(end, lp_transports[kind]->name), "+");
        }
        end[-1] = '\0';
    }
}

const char *lp_transport_names(unsigned kinds)
{
    return kinds ? joined_names[kinds] : "none";
}

void lp_transports_describe(FILE *report)
{
    for (int kind = 0; kind < LP_TRANSPORT_COUNT; kind++) {
        if (lp_transports[kind]->describe) {
            fprintf(report, "[%s]\n", lp_transports[kind]->name);
            lp_transports[kind]->describe(report);
        }
    }
}
