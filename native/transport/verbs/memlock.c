#include "transport/verbs/memlock.h"

#include <linux/capability.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/util.h"

void lp_memlock_raise(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur < limit.rlim_max) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_MEMLOCK, &limit);
    }
}

struct usage {
    size_t pinned; /* by other libraries too */
    bool exempt;   /* as root is, and a container that was given IPC_LOCK */
};

static struct usage read_usage(void)
{
    static const char pinned[] = "VmPin:", capabilities[] = "CapEff:";
    struct usage usage = {0};
    FILE *status = fopen("/proc/self/status", "re");
    if (!status)
        return usage;
    for (char line[256]; fgets(line, sizeof line, status);) {
        if (strncmp(line, pinned, strlen(pinned)) == 0)
            usage.pinned = 1024 * strtoul(line + strlen(pinned), NULL, 10);
        else if (strncmp(line, capabilities, strlen(capabilities)) == 0)
            usage.exempt = strtoull(line + strlen(capabilities), NULL, 16) >> CAP_IPC_LOCK & 1;
    }
    fclose(status);
    return usage;
}

size_t lp_memlock_available(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return SIZE_MAX;
    struct usage usage = read_usage();
    return usage.exempt ? SIZE_MAX : limit.rlim_cur - LP_MIN(usage.pinned, limit.rlim_cur);
}
