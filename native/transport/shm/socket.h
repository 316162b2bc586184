/* A Unix socket between two processes of one user and one host. Nothing here blocks.
 *
 * Within a network namespace its name is abstract, which needs no file system and cannot be left
 * behind. Between two, it must be a file. */
#ifndef LP_TRANSPORT_SHM_SOCKET_H
#define LP_TRANSPORT_SHM_SOCKET_H

#include <stdbool.h>
#include <sys/types.h>

#include "lpcoll.h"

struct lp_shm_socket_name {
    char text[88]; /* a file's absolute path, or an abstract name */
    int32_t pid;   /* of a file's owner, as /proc shows it; or 0 */
};

/* Listens under a random name. */
lpcoll_result lp_shm_socket_listen(bool abstract, struct lp_shm_socket_name *name, int *listener);

/* Closes *listener if it is open, and removes its file. */
void lp_shm_socket_unlisten(const struct lp_shm_socket_name *name, int *listener);

/* Pending while no process of this user has dialled. It hangs up on any other. */
lpcoll_result lp_shm_socket_accept(int listener, int *fd);

/* Pending while the listener's queue is full. Fails if it is another user's. */
lpcoll_result lp_shm_socket_dial(const struct lp_shm_socket_name *name, int *fd);

/* The other end's process, by its id in this PID namespace; 0 if it has none. */
pid_t lp_shm_socket_peer_pid(int fd);

#endif
