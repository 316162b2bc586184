/* What lpcoll asks of the kernel about a TCP connection. */
#ifndef LP_BASE_SOCKET_H
#define LP_BASE_SOCKET_H

#include <stdbool.h>
#include <stdint.h>

enum { LP_LONGEST_KEEPALIVE = 32767 }; /* seconds; Linux takes no more */

/* A minute, or the system's setting if that is less. The socket must still have the latter. */
int lp_socket_usual_keepalive(int fd);

/* Probes the connection whenever it has been idle for so many seconds. Probes that get no answer
 * end it no sooner than data would: after 15 minutes. */
void lp_socket_keep_alive(int fd, int seconds);

/* Ends the connection with ETIMEDOUT once the other host has owed an answer for so long. */
void lp_socket_limit_silence(int fd, int seconds);

/* Changes whenever a packet arrives, be it only the answer to a probe. */
uint32_t lp_socket_packets_received(int fd);

/* Whether it has sent bytes that were not acknowledged. A reset leaves that as it was. */
bool lp_socket_has_unacknowledged(int fd);

/* How far the bytes that were sent have come. */
struct lp_delivery {
    uint64_t bytes; /* that the other host has acknowledged */
    bool is_busy;   /* more are on their way, or held up by the network and not by the receiver */
    /* An ack that brings `bytes` to this is for all that is left, and may have been delayed; or 0.
     */
    uint64_t last_ack;
};

struct lp_delivery lp_socket_delivery(int fd);

/* Whether the connection has ended, and all that it brought has been read. */
bool lp_socket_is_exhausted(int fd);

/* Whether the other end has closed it, and it has not been reset since. */
bool lp_socket_was_closed(int fd);

/* Whether an errno means a reset: by the other host, by a box on the way, or by this host. */
bool lp_socket_was_reset(int cause);

/* Whether an errno means that this process has run out of descriptors or memory. */
bool lp_socket_is_own_limit(int cause);

/* Whether nothing more can arrive: it is closed or reset. */
bool lp_socket_has_hung_up(int fd);

/* As lp_fd_close, with a reset. */
void lp_socket_abort(int *fd);

/* As lp_fd_close. The kernel goes on to deliver what was written, also after an outage. */
void lp_socket_close(int *fd);

#endif
