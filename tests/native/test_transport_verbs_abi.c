/* lpcoll's own declaration of the verbs interface, against rdma-core's header. */
#include "check.h"

#if !__has_include(<infiniband/verbs.h>)

int main(void)
{
    puts("skipped: <infiniband/verbs.h> is not installed (Debian: libibverbs-dev)");
    return EXIT_SKIPPED;
}

#else

#include <infiniband/verbs.h>

#include "transport/verbs/abi.h"

static void same(const char *what, size_t ours, size_t theirs)
{
    CHECK(ours == theirs, "%s is %zu, but %zu in rdma-core", what, ours, theirs);
}

#define MEMBER_SIZE(type, member) sizeof(((struct type *)NULL)->member)

#define CONSTANT(name) same(#name, LP_##name, name)
#define SIZE(type) same("the size of " #type, sizeof(struct lp_##type), sizeof(struct type))
#define RENAMED(type, ours, theirs)                                                                \
    (same("the offset of " #type "." #ours, offsetof(struct lp_##type, ours),                      \
          offsetof(struct type, theirs)),                                                          \
     same("the size of " #type "." #ours, MEMBER_SIZE(lp_##type, ours),                            \
          MEMBER_SIZE(type, theirs)))
#define MEMBER(type, member) RENAMED(type, member, member)

static void check_constants(void)
{
    CONSTANT(IBV_TRANSPORT_IB);
    CONSTANT(IBV_FORK_DISABLED);
    CONSTANT(IBV_FORK_UNNEEDED);
    CONSTANT(IBV_PORT_INIT);
    CONSTANT(IBV_PORT_ACTIVE);
    CONSTANT(IBV_LINK_LAYER_ETHERNET);
    CONSTANT(IBV_QPF_GRH_REQUIRED);
    CONSTANT(IBV_MTU_256);
    CONSTANT(IBV_MTU_4096);
    CONSTANT(IBV_ACCESS_LOCAL_WRITE);
    CONSTANT(IBV_ACCESS_REMOTE_WRITE);
    CONSTANT(IBV_ACCESS_RELAXED_ORDERING);
    CONSTANT(IBV_QPT_RC);
    CONSTANT(IBV_QPS_INIT);
    CONSTANT(IBV_QPS_RTR);
    CONSTANT(IBV_QPS_RTS);
    CONSTANT(IBV_WR_RDMA_WRITE_WITH_IMM);
    CONSTANT(IBV_SEND_INLINE);
    CONSTANT(IBV_QP_STATE);
    CONSTANT(IBV_QP_ACCESS_FLAGS);
    CONSTANT(IBV_QP_PKEY_INDEX);
    CONSTANT(IBV_QP_PORT);
    CONSTANT(IBV_QP_AV);
    CONSTANT(IBV_QP_PATH_MTU);
    CONSTANT(IBV_QP_TIMEOUT);
    CONSTANT(IBV_QP_RETRY_CNT);
    CONSTANT(IBV_QP_RNR_RETRY);
    CONSTANT(IBV_QP_RQ_PSN);
    CONSTANT(IBV_QP_MAX_QP_RD_ATOMIC);
    CONSTANT(IBV_QP_MIN_RNR_TIMER);
    CONSTANT(IBV_QP_SQ_PSN);
    CONSTANT(IBV_QP_MAX_DEST_RD_ATOMIC);
    CONSTANT(IBV_QP_DEST_QPN);
    CONSTANT(IBV_WC_SUCCESS);
    CONSTANT(IBV_WC_LOC_LEN_ERR);
    CONSTANT(IBV_WC_LOC_QP_OP_ERR);
    CONSTANT(IBV_WC_LOC_PROT_ERR);
    CONSTANT(IBV_WC_WR_FLUSH_ERR);
    CONSTANT(IBV_WC_BAD_RESP_ERR);
    CONSTANT(IBV_WC_LOC_ACCESS_ERR);
    CONSTANT(IBV_WC_REM_INV_REQ_ERR);
    CONSTANT(IBV_WC_REM_ACCESS_ERR);
    CONSTANT(IBV_WC_REM_OP_ERR);
    CONSTANT(IBV_WC_RETRY_EXC_ERR);
    CONSTANT(IBV_WC_RNR_RETRY_EXC_ERR);
    CONSTANT(IBV_WC_FATAL_ERR);
}

static void check_arguments(void)
{
    same("the size of ibv_gid", sizeof(struct lp_ibv_gid), sizeof(union ibv_gid));
    CHECK(sizeof(struct lp_ibv_port_attr) >= sizeof(struct ibv_port_attr), "it has grown");
    MEMBER(ibv_port_attr, state);
    MEMBER(ibv_port_attr, active_mtu);
    MEMBER(ibv_port_attr, gid_tbl_len);
    MEMBER(ibv_port_attr, max_msg_sz);
    MEMBER(ibv_port_attr, lid);
    MEMBER(ibv_port_attr, link_layer);
    MEMBER(ibv_port_attr, flags);

    SIZE(ibv_device_attr);
    MEMBER(ibv_device_attr, vendor_id);
    MEMBER(ibv_device_attr, max_qp);
    MEMBER(ibv_device_attr, max_qp_wr);
    MEMBER(ibv_device_attr, max_sge);
    MEMBER(ibv_device_attr, max_cqe);
    MEMBER(ibv_device_attr, phys_port_cnt);

    SIZE(ibv_qp_cap);
    MEMBER(ibv_qp_cap, max_send_wr);
    MEMBER(ibv_qp_cap, max_recv_wr);
    MEMBER(ibv_qp_cap, max_send_sge);
    MEMBER(ibv_qp_cap, max_recv_sge);
    MEMBER(ibv_qp_cap, max_inline_data);

    SIZE(ibv_qp_init_attr);
    MEMBER(ibv_qp_init_attr, send_cq);
    MEMBER(ibv_qp_init_attr, recv_cq);
    MEMBER(ibv_qp_init_attr, cap);
    MEMBER(ibv_qp_init_attr, qp_type);
    MEMBER(ibv_qp_init_attr, sq_sig_all);

    SIZE(ibv_global_route);
    MEMBER(ibv_global_route, dgid);
    MEMBER(ibv_global_route, sgid_index);
    MEMBER(ibv_global_route, hop_limit);
    MEMBER(ibv_global_route, traffic_class);

    SIZE(ibv_ah_attr);
    MEMBER(ibv_ah_attr, grh);
    MEMBER(ibv_ah_attr, dlid);
    MEMBER(ibv_ah_attr, sl);
    MEMBER(ibv_ah_attr, is_global);
    MEMBER(ibv_ah_attr, port_num);

    SIZE(ibv_qp_attr);
    MEMBER(ibv_qp_attr, qp_state);
    MEMBER(ibv_qp_attr, path_mtu);
    MEMBER(ibv_qp_attr, rq_psn);
    MEMBER(ibv_qp_attr, sq_psn);
    MEMBER(ibv_qp_attr, dest_qp_num);
    MEMBER(ibv_qp_attr, qp_access_flags);
    MEMBER(ibv_qp_attr, ah_attr);
    MEMBER(ibv_qp_attr, pkey_index);
    MEMBER(ibv_qp_attr, max_rd_atomic);
    MEMBER(ibv_qp_attr, max_dest_rd_atomic);
    MEMBER(ibv_qp_attr, min_rnr_timer);
    MEMBER(ibv_qp_attr, port_num);
    MEMBER(ibv_qp_attr, timeout);
    MEMBER(ibv_qp_attr, retry_cnt);
    MEMBER(ibv_qp_attr, rnr_retry);

    SIZE(ibv_sge);
    MEMBER(ibv_sge, addr);
    MEMBER(ibv_sge, length);
    MEMBER(ibv_sge, lkey);

    SIZE(ibv_send_wr);
    MEMBER(ibv_send_wr, wr_id);
    MEMBER(ibv_send_wr, next);
    MEMBER(ibv_send_wr, sg_list);
    MEMBER(ibv_send_wr, num_sge);
    MEMBER(ibv_send_wr, opcode);
    MEMBER(ibv_send_wr, send_flags);
    MEMBER(ibv_send_wr, imm_data);
    RENAMED(ibv_send_wr, remote_addr, wr.rdma.remote_addr);
    RENAMED(ibv_send_wr, rkey, wr.rdma.rkey);

    SIZE(ibv_recv_wr);
    MEMBER(ibv_recv_wr, wr_id);
    MEMBER(ibv_recv_wr, next);
    MEMBER(ibv_recv_wr, sg_list);
    MEMBER(ibv_recv_wr, num_sge);

    SIZE(ibv_wc);
    MEMBER(ibv_wc, wr_id);
    MEMBER(ibv_wc, status);
    MEMBER(ibv_wc, vendor_err);
    MEMBER(ibv_wc, imm_data);
    MEMBER(ibv_wc, qp_num);
}

static void check_handles(void)
{
    MEMBER(ibv_device, transport_type);
    MEMBER(ibv_device, name);
    MEMBER(ibv_device, ibdev_path);
    MEMBER(ibv_comp_channel, context);
    MEMBER(ibv_comp_channel, fd);
    MEMBER(ibv_cq, context);
    MEMBER(ibv_qp, context);
    MEMBER(ibv_qp, qp_num);
    MEMBER(ibv_mr, addr);
    MEMBER(ibv_mr, length);
    MEMBER(ibv_mr, lkey);
    MEMBER(ibv_mr, rkey);
    MEMBER(ibv_context, device);
    RENAMED(ibv_context, poll_cq, ops.poll_cq);
    RENAMED(ibv_context, req_notify_cq, ops.req_notify_cq);
    RENAMED(ibv_context, post_send, ops.post_send);
    RENAMED(ibv_context, post_recv, ops.post_recv);
}

int main(void)
{
    check_constants();
    check_arguments();
    check_handles();
    return EXIT_SUCCESS;
}

#endif
