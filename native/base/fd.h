/* File descriptors that a forked child must not keep.
 *
 * Peers learn of a rank's death when its sockets close. A data-loader worker that inherited them
 * would hold them open, so every descriptor adopted here is closed in the child of a fork. */
#ifndef LP_BASE_FD_H
#define LP_BASE_FD_H

#include <stdbool.h>

/* Returns `fd`. A negative one passes through with errno intact, so wrap the call that opens it. */
int lp_fd_adopt(int fd);

/* Closes *fd if it is open, and sets it to -1. */
void lp_fd_close(int *fd);

/* The first member of state that belongs to an adopted descriptor, and is destroyed as it closes.
 */
struct lp_fd_attachment {
    void (*destroy)(struct lp_fd_attachment *self);
};

/* Destroys any earlier one; the new one may be NULL. False if there is no memory. */
bool lp_fd_attach(int fd, struct lp_fd_attachment *attachment);

/* NULL if it has none. This takes no lock. */
struct lp_fd_attachment *lp_fd_attachment(int fd);

/* Grows by one in the child of each fork, which tells a child from its parent at no cost. */
unsigned lp_fork_generation(void);

/* A doorbell is an eventfd: poll() finds it readable from a ring until the next clear. */
int lp_doorbell_open(void);
void lp_doorbell_ring(int doorbell);
void lp_doorbell_clear(int doorbell);

#endif
