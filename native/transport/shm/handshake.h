/* How two ranks pass each other the descriptors of their regions. Nothing here blocks.
 *
 * Anyone on the host can see a socket's name, and so dial it, or take it once it is free. So the
 * listener's offer also holds two secrets, and neither end sends a descriptor before the other has
 * shown one:
 *
 *     dialler -> listener   the greeting
 *     listener -> dialler   the answer, with descriptors
 *     dialler -> listener   the answer, with descriptors */
#ifndef LP_TRANSPORT_SHM_HANDSHAKE_H
#define LP_TRANSPORT_SHM_HANDSHAKE_H

#include <poll.h>

#include "base/secret.h"
#include "transport/shm/region.h"
#include "transport/shm/socket.h"

/* The listener's offer. */
struct lp_shm_address {
    struct lp_shm_socket_name name;
    struct lp_secret greeting, answer;
};

struct lp_shm_handshake {
    struct lp_shm_address address;
    int listener; /* -1 at the dialler's end */
    int fd;       /* the connection, or -1 */
    bool greeted, sent, received;
    struct lp_shm_files theirs;
};

/* To listen, follow this with lp_shm_handshake_listen(). To dial, set the address. */
void lp_shm_handshake_init(struct lp_shm_handshake *handshake);
lpcoll_result lp_shm_handshake_listen(struct lp_shm_handshake *handshake, bool same_stack);

/* Pending, with the reason recorded, until it has sent `mine` and received `theirs`. */
lpcoll_result lp_shm_handshake_advance(struct lp_shm_handshake *handshake,
                                       const struct lp_shm_files *mine);

/* What a pending handshake awaits. It must also be advanced now and then without that. */
struct pollfd lp_shm_handshake_event(const struct lp_shm_handshake *handshake);

/* Closes all that it holds, `theirs` included, and leaves it as after lp_shm_handshake_init(). */
void lp_shm_handshake_close(struct lp_shm_handshake *handshake);

#endif
