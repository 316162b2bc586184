#include "base/cpus.h"

#include <glob.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/util.h"

static bool read_line(const char *folder, const char *name, char *line, int bytes)
{
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    bool has_line = file && fgets(line, bytes, file);
    if (file)
        fclose(file);
    return has_line;
}

/* ---- The quota ---- */

/* 0 for none, which version 2 of cgroups writes as "max", and version 1 as -1. */
static double quota_in(const char *folder)
{
    char line[64];
    char *rest = line;
    long quota = 0;
    if (read_line(folder, "cpu.max", line, sizeof line)) {
        quota = strtol(line, &rest, 10);
    } else if (read_line(folder, "cpu.cfs_quota_us", line, sizeof line)) {
        quota = strtol(line, NULL, 10);
        read_line(folder, "cpu.cfs_period_us", line, sizeof line);
    }
    long period = quota > 0 ? strtol(rest, NULL, 10) : 0;
    return period > 0 ? (double)quota / (double)period : 0;
}

/* Every ancestor's quota holds too. A container may see only its own cgroup, at the top. */
static void find_tightest_quota(const char *root, const char *mount, const char *cgroup,
                                struct lp_cpus *cpus)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s%s", root, mount, cgroup);
    size_t top = LP_MIN(strlen(root) + strlen(mount), sizeof folder - 1);
    for (char *end = folder + strlen(folder); end; end = strrchr(folder + top, '/')) {
        *end = '\0';
        double quota = quota_in(folder);
        struct stat status;
        if (quota > 0 && (cpus->quota == 0 || quota <= cpus->quota) && stat(folder, &status) == 0) {
            cpus->quota = quota;
            cpus->cgroup = status.st_ino;
        }
    }
}

static bool lists_cpu(char *controllers)
{
    for (const char *name; (name = strsep(&controllers, ","));) {
        if (strcmp(name, "cpu") == 0)
            return true;
    }
    return false;
}

static void find_quota(const char *root, struct lp_cpus *cpus)
{
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "re");
    if (!file)
        return;
    while (fgets(line, sizeof line, file)) { /* "4:cpu,cpuacct:/job", or "0::/job" */
        line[strcspn(line, "\n")] = '\0';
        char *cgroup = line;
        strsep(&cgroup, ":");
        char *controllers = strsep(&cgroup, ":");
        if (cgroup && !*controllers)
            find_tightest_quota(root, "/sys/fs/cgroup", cgroup, cpus);
        else if (cgroup && lists_cpu(controllers))
            find_tightest_quota(root, "/sys/fs/cgroup/cpu", cgroup, cpus);
    }
    fclose(file);
}

void lp_cpus_find(const char *root, struct lp_cpus *cpus)
{
    *cpus = (struct lp_cpus){0};
    cpu_set_t allowed; /* too small only on a machine with far more than enough */
    bool is_known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!is_known || CPU_ISSET(cpu, &allowed))
            cpus->mask[cpu % LP_CPU_MASK_BITS / 64] |= (uint64_t)1 << cpu % 64;
    }
    find_quota(root, cpus);
}

/* ---- Shares ---- */

static bool has_cpu(const struct lp_cpus *cpus, int cpu)
{
    return cpus->mask[cpu / 64] >> cpu % 64 & 1;
}

void lp_cpu_share_count(struct lp_cpu_share *share, const struct lp_cpus *mine,
                        const struct lp_cpus *theirs)
{
    for (int cpu = 0; cpu < LP_CPU_MASK_BITS; cpu++)
        share->users[cpu] += has_cpu(theirs, cpu);
    share->quota_users += theirs->cgroup == mine->cgroup;
}

int lp_cpu_share_own(const struct lp_cpu_share *share, const struct lp_cpus *mine)
{
    static const double rounding = 1e-6;
    /* torchrun's ranks share one mask and one cgroup, also those outside this communicator. */
    const char *text = lp_option_or_environment(NULL, "LOCAL_WORLD_SIZE");
    long launched = text ? strtol(text, NULL, 10) : 1;
    launched = LP_MAX(launched, 1);

    double own = 0;
    for (int cpu = 0; cpu < LP_CPU_MASK_BITS; cpu++)
        own += has_cpu(mine, cpu) ? 1.0 / LP_MAX(share->users[cpu], 1) : 0;
    if (launched > 1)
        own = LP_MIN(own, (double)sysconf(_SC_NPROCESSORS_ONLN) / (double)launched);
    if (mine->quota > 0)
        own = LP_MIN(own, mine->quota / (double)LP_MAX(share->quota_users, launched));
    return (int)LP_MAX(own + rounding, 1);
}

int lp_cpu_share_remember(int own)
{
    static atomic_int least = INT_MAX;
    int known = least;
    while (own < known && !atomic_compare_exchange_weak(&least, &known, own)) {
    }
    return LP_MIN(own, known);
}

/* ---- NUMA nodes ---- */

/* From a list such as "0-15,32-47". */
static void read_node(const char *folder, cpu_set_t *cpus)
{
    CPU_ZERO(cpus);
    char line[4096];
    if (!read_line(folder, "cpulist", line, sizeof line))
        return;
    for (char *rest = line; *rest >= '0' && *rest <= '9'; rest += *rest == ',') {
        long first = strtol(rest, &rest, 10);
        long last = *rest == '-' ? strtol(rest + 1, &rest, 10) : first;
        for (long cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, cpus);
    }
}

void lp_cpus_keep_near(const char *root, int node, int threads, cpu_set_t *cpus)
{
    char pattern[PATH_MAX];
    int stem = snprintf(pattern, sizeof pattern, "%s/sys/devices/system/node/node*", root) - 1;
    glob_t folders;
    if (glob(pattern, GLOB_NOSORT, NULL, &folders) != 0)
        return;
    cpu_set_t near;
    CPU_ZERO(&near);
    int here = sched_getcpu();
    for (size_t i = 0; i < folders.gl_pathc; i++) {
        cpu_set_t members;
        read_node(folders.gl_pathv[i], &members);
        if (strtol(folders.gl_pathv[i] + stem, NULL, 10) == node || CPU_ISSET(here, &members))
            CPU_OR(&near, &near, &members);
    }
    globfree(&folders);
    CPU_AND(&near, &near, cpus);
    if (CPU_COUNT(&near) >= threads)
        *cpus = near;
}
