#include "transport/verbs/overrides.h"

#include <stdio.h>
#include <string.h>

#include "base/environment.h"
#include "base/error.h"
#include "base/util.h"

enum { MOST_PORT = 255 };

static lpcoll_result read_number(const char *name, int least, int most, int *value)
{
    const char *text = lp_option_or_environment(NULL, name);
    if (!text)
        return LPCOLL_SUCCESS;
    long number = lp_parse_number(text, most);
    if (number < least)
        return lp_fail_argument("%s must be a whole number from %d to %d, not \"%s\"", name, least,
                                most, text);
    *value = (int)number;
    return LPCOLL_SUCCESS;
}

/* A key, since one partition may have different indexes on different hosts. */
static lpcoll_result read_partition(int *partition)
{
    const char *text = lp_option_or_environment(NULL, "LPCOLL_VERBS_PKEY");
    if (!text)
        return LPCOLL_SUCCESS;
    char *end = NULL;
    long key = strtol(text, &end, 16);
    if (!lp_text_is(end, "") || key < 0 || key > UINT16_MAX || !(key & LP_PKEY_PARTITION))
        return lp_fail_argument("LPCOLL_VERBS_PKEY must be a partition's key in hexadecimal, such "
                                "as 0x8001, not \"%s\"",
                                text);
    *partition = (int)(key & LP_PKEY_PARTITION);
    return LPCOLL_SUCCESS;
}

static bool parse_item(char *item, int default_port, struct lp_verbs_listed *listed)
{
    const char *device = strsep(&item, ":");
    long port = item ? lp_parse_number(item, MOST_PORT) : default_port;
    if (!device[0] || strlen(device) >= sizeof listed->device || (item && port < 1))
        return false;
    snprintf(listed->device, sizeof listed->device, "%s", device);
    listed->port = (int)port;
    return true;
}

static lpcoll_result read_devices(struct lp_verbs_overrides *overrides)
{
    const char *text = lp_option_or_environment(NULL, "LPCOLL_VERBS_DEVICE");
    if (!text)
        return LPCOLL_SUCCESS;
    char list[LP_MOST_RAILS * (LP_VERBS_NAME_BYTES + sizeof ":255")];
    bool valid = lp_text_normalize(text, list, sizeof list);
    char *rest = NULL;
    for (char *item = strtok_r(list, ", ", &rest); item && valid;
         item = strtok_r(NULL, ", ", &rest)) {
        valid = overrides->listed_count < LP_MOST_RAILS &&
                parse_item(item, overrides->port, &overrides->listed[overrides->listed_count]);
        overrides->listed_count += valid;
    }
    if (!valid || overrides->listed_count == 0)
        return lp_fail_argument("LPCOLL_VERBS_DEVICE must list up to %d devices, each perhaps with "
                                "a port, such as mlx5_0,mlx5_3:1, not \"%s\"",
                                LP_MOST_RAILS, text);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_verbs_overrides_read(struct lp_verbs_overrides *overrides)
{
    *overrides = (struct lp_verbs_overrides){
        .port = LP_VERBS_ANY,
        .gid_index = LP_VERBS_ANY,
        .partition = LP_VERBS_ANY,
    };
    LP_TRY(read_number("LPCOLL_VERBS_PORT", 1, MOST_PORT, &overrides->port));
    LP_TRY(read_devices(overrides));
    LP_TRY(read_number("LPCOLL_VERBS_GID_INDEX", 0, LP_VERBS_MAX_GIDS - 1, &overrides->gid_index));
    LP_TRY(read_partition(&overrides->partition));
    LP_TRY(read_number("LPCOLL_VERBS_SERVICE_LEVEL", 0, 15, &overrides->service_level));
    return read_number("LPCOLL_VERBS_TRAFFIC_CLASS", 0, 255, &overrides->traffic_class);
}

bool lp_verbs_listed_names(const struct lp_verbs_listed *listed, const struct lp_verbs_port *port)
{
    return lp_text_is(listed->device, port->device) &&
           (listed->port == LP_VERBS_ANY || listed->port == port->number);
}

int lp_verbs_overrides_find(const struct lp_verbs_overrides *overrides,
                            const struct lp_verbs_port *port)
{
    for (int i = 0; i < overrides->listed_count; i++)
        if (lp_verbs_listed_names(&overrides->listed[i], port))
            return i;
    return LP_VERBS_ANY;
}

lpcoll_result lp_verbs_overrides_blame(void)
{
    static const char *const names[] = {"LPCOLL_VERBS_DEVICE", "LPCOLL_VERBS_PORT",
                                        "LPCOLL_VERBS_GID_INDEX", "LPCOLL_VERBS_PKEY"};
    char settings[LP_MESSAGE_BYTES / 2] = "";
    for (size_t i = 0; i < LP_LENGTH(names); i++) {
        const char *text = lp_option_or_environment(NULL, names[i]);
        size_t length = strlen(settings);
        if (text)
            snprintf(settings + length, sizeof settings - length, " %s=%s", names[i], text);
    }
    return settings[0] ? lp_fail_argument("cannot use%s: %s", settings, lpcoll_last_error())
                       : LPCOLL_ERROR_SYSTEM;
}
