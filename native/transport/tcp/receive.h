/* The TCP transport's functions for receiving, as transport.h describes them. */
#ifndef LP_TRANSPORT_TCP_RECEIVE_H
#define LP_TRANSPORT_TCP_RECEIVE_H

#include "transport/tcp/state.h"

lpcoll_result lp_tcp_receive(struct lp_transport *self, int peer, size_t held, const void **frame,
                             size_t *bytes);
lpcoll_result lp_tcp_peek(struct lp_transport *self, int peer, const void **head, size_t *bytes);
lpcoll_result lp_tcp_receive_into(struct lp_transport *self, int peer, struct lp_scatter *scatter,
                                  const void **frame);
lpcoll_result lp_tcp_release(struct lp_transport *self, int peer);
lpcoll_result lp_tcp_arm_receive(struct lp_transport *self, int peer, struct pollfd *event);

#endif
