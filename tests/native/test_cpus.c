/* The processors that a rank has to itself, on made-up machines, and the threads that it takes. */
#include <string.h>

#include "base/cpus.h"
#include "base/util.h"
#include "check.h"
#include "engine/threads.h"

static char root[] = "/tmp/lpcoll-cpus-XXXXXX";

static void shell(const char *commands)
{
    char line[2048];
    snprintf(line, sizeof line,
             "set -e; cd %s; put() { mkdir -p ${1%%/*}; printf \"$2\" >$1; }; %s", root, commands);
    CHECK(system(line) == 0, "failed: %s", commands); /* NOLINT(cert-env33-c) */
}

static double quota_with(const char *files)
{
    shell("rm -rf proc sys");
    shell(files);
    struct lp_cpus cpus;
    lp_cpus_find(root, &cpus);
    return cpus.quota;
}

static void finds_the_tightest_quota(void)
{
    static const struct {
        double quota;
        const char *files;
    } machines[] = {
        {0, "true"},
        {0, "put proc/self/cgroup '0::/\\n'; put sys/fs/cgroup/cpu.max 'max 100000\\n'"},
        {2.5, "put proc/self/cgroup '0::/\\n'; put sys/fs/cgroup/cpu.max '250000 100000\\n'"},
        /* Kubernetes: the pod's limit is below the container's. */
        {4, "put proc/self/cgroup '0::/pod/box\\n'; put sys/fs/cgroup/pod/cpu.max '400000 100000';"
            "put sys/fs/cgroup/pod/box/cpu.max '800000 100000'"},
        /* Version 1, in a container that sees its own cgroup at the top. */
        {6, "put proc/self/cgroup '5:cpuset:/x\\n4:cpu,cpuacct:/docker/abc\\n';"
            "put sys/fs/cgroup/cpu/cpu.cfs_quota_us 300000;"
            "put sys/fs/cgroup/cpu/cpu.cfs_period_us 50000"},
        {0, "put proc/self/cgroup '4:cpu:/\\n'; put sys/fs/cgroup/cpu/cpu.cfs_quota_us '%s-1';"
            "put sys/fs/cgroup/cpu/cpu.cfs_period_us 100000"},
    };
    for (size_t i = 0; i < LP_LENGTH(machines); i++) {
        double quota = quota_with(machines[i].files);
        CHECK(quota == machines[i].quota, "machine %zu has a quota of %g", i, quota);
    }
}

static struct lp_cpus bound_to(int first, int count, uint64_t cgroup, double quota)
{
    struct lp_cpus cpus = {.cgroup = cgroup, .quota = quota};
    for (int cpu = first; cpu < first + count; cpu++)
        cpus.mask[cpu / 64] |= (uint64_t)1 << cpu % 64;
    return cpus;
}

static void expect_share(int expected, struct lp_cpus mine, struct lp_cpus theirs, int others)
{
    struct lp_cpu_share share = {0};
    lp_cpu_share_count(&share, &mine, &mine);
    for (int i = 0; i < others; i++)
        lp_cpu_share_count(&share, &mine, &theirs);
    int own = lp_cpu_share_own(&share, &mine);
    CHECK(own == expected, "%d processors, not %d", own, expected);
}

static void shares_processors_and_quota_among_ranks(void)
{
    struct lp_cpus all = bound_to(0, 96, 0, 0);
    expect_share(96, all, all, 0);
    expect_share(12, all, all, 7);
    expect_share(32, all, all, 2);
    expect_share(1, all, all, 200);
    expect_share(12, bound_to(0, 12, 0, 0), bound_to(12, 84, 0, 0), 7);
    expect_share(4, bound_to(0, 96, 1, 16), bound_to(0, 96, 1, 16), 3);  /* one container */
    expect_share(16, bound_to(0, 96, 1, 16), bound_to(0, 96, 2, 16), 3); /* one each */
    expect_share(1, bound_to(0, 96, 1, 0.5), all, 0);
    setenv("LOCAL_WORLD_SIZE", "100000", 1); /* ranks that are not in the communicator */
    expect_share(1, all, all, 0);
    unsetenv("LOCAL_WORLD_SIZE");
}

static int count_near(int node, int threads)
{
    cpu_set_t cpus;
    memset(&cpus, 0xff, sizeof cpus);
    lp_cpus_keep_near(root, node, threads, &cpus);
    return CPU_COUNT(&cpus);
}

/* This thread runs on node 0. */
static void stays_near_the_caller_and_the_card(void)
{
    CHECK(count_near(1, 2) == CPU_SETSIZE, "it needs NUMA");
    shell("n=sys/devices/system/node; put $n/node0/cpulist '0-999\\n';"
          "put $n/node1/cpulist '1000-1003,1010\\n'; put $n/node12/cpulist '1020-1021\\n'");
    CHECK(count_near(-1, 2) == 1000 && count_near(0, 2) == 1000, "not the caller's node");
    CHECK(count_near(1, 2) == 1005 && count_near(12, 2) == 1002, "not the card's node too");
    CHECK(count_near(1, 1006) == CPU_SETSIZE, "threads must share processors");
}

static void takes_the_threads_that_the_link_can_use(void)
{
    CHECK(lp_threads_for(0, 64) == 1 && lp_threads_for(1e9, 64) == 1, "idle threads");
    int for_verbs = lp_threads_for(lp_usable_rate(100e9, false), 64);
    int for_sockets = lp_threads_for(lp_usable_rate(100e9, true), 64);
    CHECK(for_verbs == 17 && for_sockets == 5, "%d and %d threads", for_verbs, for_sockets);
    CHECK(lp_threads_for(400e9, 12) == 12, "more than the rank owns");
}

static int calls_until_warned(struct lp_call_times call, int interruption)
{
    struct lp_slowness slowness = {0};
    for (int calls = 1; calls < 100; calls++) {
        if (lp_slowness_add(&slowness,
                            calls == interruption ? (struct lp_call_times){1, 1, 2} : call))
            return calls;
    }
    return 0;
}

static void notices_only_a_codec_that_is_steadily_slower_than_none(void)
{
    struct lp_call_times slow = {.elapsed = 3, .busy = 3, .exact = 1};
    CHECK(calls_until_warned(slow, 0) == 5 && calls_until_warned(slow, 4) == 9, "not in a row");
    CHECK(!calls_until_warned((struct lp_call_times){3, 3, 4}, 0), "the codec pays");
    CHECK(!calls_until_warned((struct lp_call_times){9, 3, 1}, 0), "the call mostly waits");
    CHECK(lp_slowness_threads_needed(&(struct lp_slowness){1, slow}, 2) == 12, "wrong advice");
}

int main(void)
{
    clearenv();
    CHECK(mkdtemp(root), "no folder");
    finds_the_tightest_quota();
    shares_processors_and_quota_among_ranks();
    stays_near_the_caller_and_the_card();
    takes_the_threads_that_the_link_can_use();
    notices_only_a_codec_that_is_steadily_slower_than_none();
    shell("rm -r \"$PWD\"");
    return EXIT_SUCCESS;
}
