/* The TCP transport's functions for sending, as transport.h describes them. */
#ifndef LP_TRANSPORT_TCP_SEND_H
#define LP_TRANSPORT_TCP_SEND_H

#include "transport/tcp/state.h"

lpcoll_result lp_tcp_progress(struct lp_transport *self);
bool lp_tcp_is_drained(struct lp_transport *self, int peer);
void lp_tcp_unpin(struct lp_transport *self);
lpcoll_result lp_tcp_acquire(struct lp_transport *self, int peer, size_t capacity, void **frame);
lpcoll_result lp_tcp_commit(struct lp_transport *self, int peer, size_t bytes);
lpcoll_result lp_tcp_commit_iovec(struct lp_transport *self, int peer, size_t bytes,
                                  const struct lp_iovec *iovec);
lpcoll_result lp_tcp_arm_send(struct lp_transport *self, struct pollfd *events, size_t *count);

#endif
