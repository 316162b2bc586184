/* libibverbs, opened at run time so that lpcoll works on hosts without it. */
#ifndef LP_TRANSPORT_VERBS_LIBRARY_H
#define LP_TRANSPORT_VERBS_LIBRARY_H

#include <stdbool.h>

#include "lpcoll.h"
#include "transport/verbs/abi.h"

/* Each member is the function of that name with ibv_ in front. */
struct lp_ibv_library {
    int (*fork_init)(void);
    struct lp_ibv_device **(*get_device_list)(int *count);
    void (*free_device_list)(struct lp_ibv_device **list);
    struct lp_ibv_context *(*open_device)(struct lp_ibv_device *device);
    int (*close_device)(struct lp_ibv_context *context);
    int (*query_device)(struct lp_ibv_context *context, struct lp_ibv_device_attr *limits);
    int (*query_port)(struct lp_ibv_context *context, uint8_t port, struct lp_ibv_port_attr *state);
    int (*query_gid)(struct lp_ibv_context *context, uint8_t port, int index,
                     struct lp_ibv_gid *gid);
    struct lp_ibv_pd *(*alloc_pd)(struct lp_ibv_context *context);
    int (*dealloc_pd)(struct lp_ibv_pd *pd);
    struct lp_ibv_mr *(*reg_mr)(struct lp_ibv_pd *pd, void *memory, size_t bytes, int access);
    int (*dereg_mr)(struct lp_ibv_mr *mr);
    struct lp_ibv_comp_channel *(*create_comp_channel)(struct lp_ibv_context *context);
    int (*destroy_comp_channel)(struct lp_ibv_comp_channel *channel);
    struct lp_ibv_cq *(*create_cq)(struct lp_ibv_context *context, int entries, void *tag,
                                   struct lp_ibv_comp_channel *channel, int vector);
    int (*destroy_cq)(struct lp_ibv_cq *cq);
    int (*get_cq_event)(struct lp_ibv_comp_channel *channel, struct lp_ibv_cq **cq, void **tag);
    void (*ack_cq_events)(struct lp_ibv_cq *cq, unsigned count);
    struct lp_ibv_qp *(*create_qp)(struct lp_ibv_pd *pd, struct lp_ibv_qp_init_attr *wishes);
    int (*modify_qp)(struct lp_ibv_qp *qp, struct lp_ibv_qp_attr *settings, int mask);
    int (*destroy_qp)(struct lp_ibv_qp *qp);

    /* NULL in older libraries. */
    int (*is_fork_initialized)(void);
    struct lp_ibv_mr *(*reg_mr_iova2)(struct lp_ibv_pd *pd, void *memory, size_t bytes,
                                      uint64_t address, unsigned access);
};

/* Valid once lp_ibv_load() has succeeded. The library is never unloaded. */
extern struct lp_ibv_library lp_ibv;

/* Also raises the limit on locked memory, which even opening a device may need. */
lpcoll_result lp_ibv_load(void);

/* With relaxed ordering on the PCI bus, where that can be had. NULL, with errno set, on failure. */
struct lp_ibv_mr *lp_ibv_register(struct lp_ibv_pd *pd, void *memory, size_t bytes, int access);

/* So it is since Linux 5.12. Before, a child must do without the pages that are registered. */
bool lp_ibv_fork_copies_pinned_pages(void);

/* What the status of a failed work completion means, and what to check. */
const char *lp_ibv_explain(int status);

#endif
