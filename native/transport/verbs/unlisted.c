#include "transport/verbs/unlisted.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "transport/verbs/sysfs.h"

enum cause { NO_UVERBS, NO_BROADCOM_PROVIDER, NO_PROVIDER, NO_DEVICE_FILE, CAUSES };

static const char *const explanations[CAUSES] = {
    [NO_UVERBS] = "the module ib_uverbs is not loaded",
    [NO_BROADCOM_PROVIDER] = "libibverbs has no provider that fits its driver: Broadcom's own "
                             "driver needs the libbnxt_re of the same release, in a container too",
    [NO_PROVIDER] = "libibverbs has no provider that fits its driver: install ibverbs-providers, "
                    "or the vendor's if the driver is the vendor's, in a container too",
    [NO_DEVICE_FILE] = "its file in /dev/infiniband is missing: give a container that folder",
};

static bool is_listed(struct lp_ibv_device *const *listed, const char *name)
{
    while (listed && *listed && strcmp((*listed)->name, name) != 0)
        listed++;
    return listed && *listed;
}

static enum cause find_cause(const char *device_path, const glob_t *character_devices)
{
    for (size_t i = 0; i < character_devices->gl_pathc; i++) {
        const char *path = character_devices->gl_pathv[i];
        if (strcmp(lp_sysfs_read("%s/ibdev", path).text, basename(device_path)) != 0)
            continue;
        char file[PATH_MAX];
        snprintf(file, sizeof file, "/dev/infiniband/%s", basename(path));
        if (access(file, F_OK) != 0)
            return NO_DEVICE_FILE;
        bool broadcom = strstr(lp_sysfs_link("%s/device/driver", device_path).text, "bnxt");
        return broadcom ? NO_BROADCOM_PROVIDER : NO_PROVIDER;
    }
    return NO_UVERBS;
}

void lp_verbs_explain_unlisted(struct lp_ibv_device *const *listed, char *text, size_t capacity)
{
    glob_t devices = lp_sysfs_find("class/infiniband/*");
    glob_t character_devices = lp_sysfs_find("class/infiniband_verbs/uverbs*");

    const char *first[CAUSES] = {0};
    int count[CAUSES] = {0};
    for (size_t i = 0; i < devices.gl_pathc; i++) {
        const char *name = basename(devices.gl_pathv[i]);
        if (is_listed(listed, name))
            continue;
        enum cause cause = find_cause(devices.gl_pathv[i], &character_devices);
        if (count[cause]++ == 0)
            first[cause] = name;
    }
    for (int cause = 0; cause < CAUSES; cause++) {
        if (count[cause] == 0)
            continue;
        char others[32] = "";
        if (count[cause] > 1)
            snprintf(others, sizeof others, " (and %d more)", count[cause] - 1);
        size_t length = strlen(text);
        snprintf(text + length, capacity - length, "%sthe kernel has %s%s, but %s",
                 length ? "; " : "", first[cause], others, explanations[cause]);
    }
    globfree(&character_devices);
    globfree(&devices);
}
