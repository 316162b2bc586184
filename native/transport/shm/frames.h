/* The shared-memory transport's functions for frames, as transport.h describes them. */
#ifndef LP_TRANSPORT_SHM_FRAMES_H
#define LP_TRANSPORT_SHM_FRAMES_H

#include "transport/shm/state.h"

lpcoll_result lp_shm_acquire(struct lp_transport *self, int rank, size_t capacity, void **frame);
lpcoll_result lp_shm_commit(struct lp_transport *self, int rank, size_t bytes);
lpcoll_result lp_shm_commit_iovec(struct lp_transport *self, int rank, size_t bytes,
                                  const struct lp_iovec *iovec);
lpcoll_result lp_shm_taken_ahead(struct lp_transport *self, int rank, size_t *bytes);
void lp_shm_defer(struct lp_transport *self, int rank, size_t bytes, struct lp_iovec *iovec);
void lp_shm_commit_deferred(struct lp_transport *self, int rank);
void lp_shm_unpin(struct lp_transport *self);
lpcoll_result lp_shm_progress(struct lp_transport *self);
bool lp_shm_is_drained(struct lp_transport *self, int rank);

lpcoll_result lp_shm_receive(struct lp_transport *self, int rank, size_t held, const void **frame,
                             size_t *bytes);
lpcoll_result lp_shm_peek(struct lp_transport *self, int rank, const void **head, size_t *bytes);
lpcoll_result lp_shm_receive_into(struct lp_transport *self, int rank, struct lp_scatter *scatter,
                                  const void **frame);
lpcoll_result lp_shm_release(struct lp_transport *self, int rank);

lpcoll_result lp_shm_arm_receive(struct lp_transport *self, int rank, struct pollfd *event);
lpcoll_result lp_shm_arm_send(struct lp_transport *self, struct pollfd *events, size_t *count);
void lp_shm_disarm(struct lp_transport *self);

/* Frees the room of all frames that the peer has not released. */
void lp_shm_take_back(struct shm *shm, struct peer *peer);

#endif
