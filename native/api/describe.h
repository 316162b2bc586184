/* What `python -m lpcoll.info` shows. */
#ifndef LP_API_DESCRIBE_H
#define LP_API_DESCRIBE_H

#include "lpcoll.h"

/* Lines for a person, to be freed by the caller; NULL if there is no memory. A line in brackets
 * starts a section. */
char *lp_describe_host(void);

/* The peer's host name, the transport that reaches it, and why not each better one, a line each. */
char *lp_describe_link(const lpcoll_comm *comm, int peer);

#endif
