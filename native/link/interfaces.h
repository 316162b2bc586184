/* The paths of a transport that sends on sockets: a rank's network interfaces. */
#ifndef LP_LINK_INTERFACES_H
#define LP_LINK_INTERFACES_H

#include "bootstrap/address.h"

/* First that of the pair's own socket, which pairs only with its like; `used` is its address, or
 * NULL if that is none of the rank's. Then, if `all`, the other interfaces of its kind. */
void lp_interface_paths(const struct lp_addresses *addresses, const struct lp_address *used,
                        bool all, struct lp_paths *paths);

#endif
