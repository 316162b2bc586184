/* The part of libibverbs' binary interface that lpcoll uses.
 *
 * Declaring it here lets a build made without rdma-core's headers use verbs wherever it runs. The
 * interface has been stable since libibverbs 1.1. Names follow the manual pages, with a prefix;
 * test_transport_verbs_abi.c compares each size, offset and constant with the real header. */
#ifndef LP_TRANSPORT_VERBS_ABI_H
#define LP_TRANSPORT_VERBS_ABI_H

#include <stddef.h>
#include <stdint.h>

enum {
    LP_IBV_TRANSPORT_IB = 0, /* InfiniBand and RoCE, as against iWARP and others */
    LP_IBV_FORK_DISABLED = 0,
    LP_IBV_FORK_UNNEEDED = 2,

    LP_IBV_PORT_INIT = 2,
    LP_IBV_PORT_ACTIVE = 4,
    LP_IBV_LINK_LAYER_ETHERNET = 2,
    LP_IBV_QPF_GRH_REQUIRED = 1,
    LP_IBV_MTU_256 = 1, /* each further value doubles it */
    LP_IBV_MTU_4096 = 5,

    LP_IBV_ACCESS_LOCAL_WRITE = 1,
    LP_IBV_ACCESS_REMOTE_WRITE = 2,
    LP_IBV_ACCESS_RELAXED_ORDERING = 1 << 20,

    LP_IBV_QPT_RC = 2,
    LP_IBV_QPS_INIT = 1,
    LP_IBV_QPS_RTR = 2,
    LP_IBV_QPS_RTS = 3,

    LP_IBV_WR_RDMA_WRITE_WITH_IMM = 1,
    LP_IBV_SEND_INLINE = 8,
};

/* Which members of lp_ibv_qp_attr are meant. */
enum {
    LP_IBV_QP_STATE = 0x1,
    LP_IBV_QP_ACCESS_FLAGS = 0x8,
    LP_IBV_QP_PKEY_INDEX = 0x10,
    LP_IBV_QP_PORT = 0x20,
    LP_IBV_QP_AV = 0x80,
    LP_IBV_QP_PATH_MTU = 0x100,
    LP_IBV_QP_TIMEOUT = 0x200,
    LP_IBV_QP_RETRY_CNT = 0x400,
    LP_IBV_QP_RNR_RETRY = 0x800,
    LP_IBV_QP_RQ_PSN = 0x1000,
    LP_IBV_QP_MAX_QP_RD_ATOMIC = 0x2000,
    LP_IBV_QP_MIN_RNR_TIMER = 0x8000,
    LP_IBV_QP_SQ_PSN = 0x10000,
    LP_IBV_QP_MAX_DEST_RD_ATOMIC = 0x20000,
    LP_IBV_QP_DEST_QPN = 0x100000,
};

/* The outcomes that a write on a reliable connection can have. */
enum {
    LP_IBV_WC_SUCCESS = 0,
    LP_IBV_WC_LOC_LEN_ERR = 1,
    LP_IBV_WC_LOC_QP_OP_ERR = 2,
    LP_IBV_WC_LOC_PROT_ERR = 4,
    LP_IBV_WC_WR_FLUSH_ERR = 5,
    LP_IBV_WC_BAD_RESP_ERR = 7,
    LP_IBV_WC_LOC_ACCESS_ERR = 8,
    LP_IBV_WC_REM_INV_REQ_ERR = 9,
    LP_IBV_WC_REM_ACCESS_ERR = 10,
    LP_IBV_WC_REM_OP_ERR = 11,
    LP_IBV_WC_RETRY_EXC_ERR = 12,
    LP_IBV_WC_RNR_RETRY_EXC_ERR = 13,
    LP_IBV_WC_FATAL_ERR = 19,
};

/* ---- Filled in by lpcoll, or by the library on lpcoll's stack: declared at full size ---- */

struct lp_ibv_gid {
    _Alignas(uint64_t) uint8_t raw[16];
};

struct lp_ibv_device_attr {
    uint64_t unused_identity[12];
    uint32_t vendor_id;
    uint32_t unused_model[2];
    int max_qp;
    int max_qp_wr;
    unsigned unused_capabilities;
    int max_sge;
    int unused_limits[2];
    int max_cqe;
    int unused_other_limits[22];
    uint8_t unused_partitions[3];
    uint8_t phys_port_cnt;
};

struct lp_ibv_port_attr {
    int state;
    int unused_max_mtu;
    int active_mtu;
    int gid_tbl_len;
    uint32_t unused_capabilities;
    uint32_t max_msg_sz;
    uint16_t unused_counters[5];
    uint16_t lid;
    uint8_t unused_link[10];
    uint8_t link_layer;
    uint8_t flags;
    uint8_t unused_additions[16]; /* this struct grows with rdma-core's releases */
};

struct lp_ibv_qp_cap {
    uint32_t max_send_wr, max_recv_wr;
    uint32_t max_send_sge, max_recv_sge;
    uint32_t max_inline_data;
};

struct lp_ibv_qp_init_attr {
    void *unused_context;
    struct lp_ibv_cq *send_cq, *recv_cq;
    void *unused_shared_queue;
    struct lp_ibv_qp_cap cap;
    int qp_type;
    int sq_sig_all;
};

struct lp_ibv_global_route {
    struct lp_ibv_gid dgid;
    uint32_t unused_flow_label;
    uint8_t sgid_index, hop_limit, traffic_class;
};

struct lp_ibv_ah_attr {
    struct lp_ibv_global_route grh;
    uint16_t dlid;
    uint8_t sl;
    uint8_t unused_path[2];
    uint8_t is_global, port_num;
};

struct lp_ibv_qp_attr {
    int qp_state;
    int unused_current_state;
    int path_mtu;
    uint32_t unused_migration_and_key[2];
    uint32_t rq_psn, sq_psn, dest_qp_num, qp_access_flags;
    struct lp_ibv_qp_cap unused_cap;
    struct lp_ibv_ah_attr ah_attr, unused_alternate_path;
    uint16_t pkey_index;
    uint8_t unused_draining[4];
    uint8_t max_rd_atomic, max_dest_rd_atomic;
    uint8_t min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry;
    uint8_t unused_rest[7];
};

struct lp_ibv_sge {
    uint64_t addr;
    uint32_t length, lkey;
};

struct lp_ibv_send_wr {
    uint64_t wr_id;
    struct lp_ibv_send_wr *next;
    struct lp_ibv_sge *sg_list;
    int num_sge;
    int opcode;
    uint32_t send_flags;
    uint32_t imm_data; /* in network byte order */
    uint64_t remote_addr;
    uint32_t rkey;
    uint32_t unused_other_opcodes[19];
};

struct lp_ibv_recv_wr {
    uint64_t wr_id;
    struct lp_ibv_recv_wr *next;
    struct lp_ibv_sge *sg_list;
    int num_sge;
};

struct lp_ibv_wc {
    uint64_t wr_id;
    int status;
    int unused_opcode;
    uint32_t vendor_err;
    uint32_t unused_length;
    uint32_t imm_data; /* in network byte order; valid only on success */
    uint32_t qp_num;
    uint32_t unused_source[4];
};

/* ---- Allocated by the library: declared up to the last member that lpcoll reads ---- */

struct lp_ibv_pd;

struct lp_ibv_device {
    void *unused_functions[2];
    int unused_node_type;
    int transport_type;
    char name[64];
    char unused_character_device[64 + 256];
    char ibdev_path[256]; /* in sysfs */
};

struct lp_ibv_comp_channel {
    struct lp_ibv_context *context;
    int fd;
};

struct lp_ibv_cq {
    struct lp_ibv_context *context;
};

struct lp_ibv_qp {
    struct lp_ibv_context *context;
    void *unused_links[5];
    uint32_t unused_handle;
    uint32_t qp_num;
};

struct lp_ibv_mr {
    void *unused_owners[2];
    void *addr;
    size_t length;
    uint32_t unused_handle;
    uint32_t lkey, rkey;
};

/* The fast path has no exported symbols: callers go through the provider's table. */
struct lp_ibv_context {
    struct lp_ibv_device *device;
    void *unused_before[11];
    int (*poll_cq)(struct lp_ibv_cq *cq, int capacity, struct lp_ibv_wc *completions);
    int (*req_notify_cq)(struct lp_ibv_cq *cq, int solicited_only);
    void *unused_between[12];
    int (*post_send)(struct lp_ibv_qp *qp, struct lp_ibv_send_wr *work,
                     struct lp_ibv_send_wr **refused);
    int (*post_recv)(struct lp_ibv_qp *qp, struct lp_ibv_recv_wr *work,
                     struct lp_ibv_recv_wr **refused);
};

#endif
