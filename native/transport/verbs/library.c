#include "transport/verbs/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "base/error.h"
#include "base/symbols.h"
#include "base/util.h"
#include "transport/verbs/memlock.h"

struct lp_ibv_library lp_ibv;

#define FUNCTION(name)                                                                             \
    {                                                                                              \
        "ibv_" #name, &lp_ibv.name                                                                 \
    }

static const struct lp_symbol functions[] = {
    FUNCTION(fork_init),
    FUNCTION(get_device_list),
    FUNCTION(free_device_list),
    FUNCTION(open_device),
    FUNCTION(close_device),
    FUNCTION(query_device),
    FUNCTION(query_port),
    FUNCTION(query_gid),
    FUNCTION(alloc_pd),
    FUNCTION(dealloc_pd),
    FUNCTION(reg_mr),
    FUNCTION(dereg_mr),
    FUNCTION(create_comp_channel),
    FUNCTION(destroy_comp_channel),
    FUNCTION(create_cq),
    FUNCTION(destroy_cq),
    FUNCTION(get_cq_event),
    FUNCTION(ack_cq_events),
    FUNCTION(create_qp),
    FUNCTION(modify_qp),
    FUNCTION(destroy_qp),
};

static const struct lp_symbol newer_functions[] = {
    FUNCTION(is_fork_initialized),
    FUNCTION(reg_mr_iova2),
};

_Static_assert((LP_LENGTH(functions) + LP_LENGTH(newer_functions)) * sizeof(void *) ==
                   sizeof lp_ibv,
               "a function is missing");

static struct lp_error outcome;
static bool fork_copies_pinned_pages;

/* Before Linux 5.12 a fork can move pinned pages from under the card. lpcoll keeps its own buffers
 * out of children; this does the same for the provider's queues. It is refused if the process has
 * registered memory already, and then only RDMAV_FORK_SAFE=1 helps. */
static void protect_queues_from_fork(void)
{
    if (!lp_ibv.is_fork_initialized || lp_ibv.is_fork_initialized() == LP_IBV_FORK_DISABLED)
        lp_ibv.fork_init();
}

static lpcoll_result load(void)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW);
    if (!library)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "cannot load libibverbs (%s); install rdma-core (Debian and Ubuntu: "
                       "libibverbs1 and ibverbs-providers)",
                       dlerror());
    const char *missing = lp_symbols_bind(library, functions, LP_LENGTH(functions));
    if (missing)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "this libibverbs has no %s; install rdma-core's", missing);
    for (size_t i = 0; i < LP_LENGTH(newer_functions); i++)
        lp_symbols_bind(library, &newer_functions[i], 1);
    protect_queues_from_fork();
    fork_copies_pinned_pages =
        lp_ibv.is_fork_initialized && lp_ibv.is_fork_initialized() == LP_IBV_FORK_UNNEEDED;
    return LPCOLL_SUCCESS;
}

static void load_and_remember(void)
{
    if (load() != LPCOLL_SUCCESS)
        outcome = *lp_error_last();
}

lpcoll_result lp_ibv_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_and_remember);
    if (outcome.code != LPCOLL_SUCCESS)
        return lp_error_raise(&outcome);
    lp_memlock_raise();
    return LPCOLL_SUCCESS;
}

/* The order of a frame's bytes does not matter, because only its completion announces it. */
struct lp_ibv_mr *lp_ibv_register(struct lp_ibv_pd *pd, void *memory, size_t bytes, int access)
{
    struct lp_ibv_mr *keys = NULL;
    if (lp_ibv.reg_mr_iova2)
        keys = lp_ibv.reg_mr_iova2(pd, memory, bytes, (uintptr_t)memory,
                                   (unsigned)access | LP_IBV_ACCESS_RELAXED_ORDERING);
    return keys ? keys : lp_ibv.reg_mr(pd, memory, bytes, access);
}

bool lp_ibv_fork_copies_pinned_pages(void)
{
    return fork_copies_pinned_pages;
}

const char *lp_ibv_explain(int status)
{
    switch (status) {
    case LP_IBV_WC_RETRY_EXC_ERR:
        return "its card does not answer; the process has died, the link is down, or the two ports "
               "cannot reach each other (compare python -m lpcoll.info on both hosts; "
               "LPCOLL_VERBS_RETRY_SECONDS sets how long a card tries)";
    case LP_IBV_WC_RNR_RETRY_EXC_ERR:
        return "it had no receive posted";
    case LP_IBV_WC_WR_FLUSH_ERR:
        return "the card closed the connection after an error; see the kernel's log";
    case LP_IBV_WC_REM_ACCESS_ERR:
        return "its card refused access to its memory; it may be shutting down";
    case LP_IBV_WC_REM_INV_REQ_ERR:
        return "its card rejected a write as invalid; check that both ports have the same MTU";
    case LP_IBV_WC_REM_OP_ERR:
    case LP_IBV_WC_BAD_RESP_ERR:
        return "its card could not carry out a write; see the kernel's log on its host";
    case LP_IBV_WC_LOC_LEN_ERR:
        return "a frame is longer than the local port allows";
    case LP_IBV_WC_LOC_PROT_ERR:
    case LP_IBV_WC_LOC_ACCESS_ERR:
        return "the local card was denied access to memory; check the IOMMU and the kernel's log";
    case LP_IBV_WC_LOC_QP_OP_ERR:
    case LP_IBV_WC_FATAL_ERR:
        return "the local card failed; see the kernel's log";
    default:
        return "the local card reported an unusual error; see the kernel's log";
    }
}
