/* The communicator, and what the Python package needs of it beyond lpcoll.h. */
#ifndef LP_ENGINE_COMM_H
#define LP_ENGINE_COMM_H

#include "engine/queue.h"

struct lpcoll_comm {
    struct lp_defaults defaults;
    struct lp_engine engine;
    struct lp_queue queue;
};

/* The first half of lpcoll_comm_destroy, safe while other threads still use the handle. */
void lp_comm_close(lpcoll_comm *comm);

/* Lines for a person, to be freed by the caller; NULL if there is no memory. A line in brackets
 * starts a section. */
char *lp_describe_host(void);

/* The peer's host name, the transport that reaches it, and why not each better one, a line each. */
char *lp_describe_link(const lpcoll_comm *comm, int peer);

#endif
