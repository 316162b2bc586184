/* A port's addresses, and how far each kind reaches. */
#ifndef LP_TRANSPORT_VERBS_GID_H
#define LP_TRANSPORT_VERBS_GID_H

#include <stdbool.h>

#include "transport/verbs/abi.h"

/* InfiniBand's, and the usual one of IPv6. */
enum { LP_GID_PREFIX_BITS = 64 };

enum lp_gid_type { LP_GID_UNSET, LP_GID_INFINIBAND, LP_GID_ROCE_V1, LP_GID_ROCE_V2 };

struct lp_gid {
    enum lp_gid_type type;
    int prefix_bits; /* of its 128, those that name the subnet */
    struct lp_ibv_gid address;
};

/* From worst to best. Every port has a link-local IPv6 address, so that says least. */
enum lp_gid_scope {
    LP_SCOPE_NONE,
    LP_SCOPE_ROCE_V1,
    LP_SCOPE_LOCAL_IPV6,
    LP_SCOPE_LOCAL_IPV4,
    LP_SCOPE_ROUTABLE_IPV6,
    LP_SCOPE_ROUTABLE_IPV4,
    LP_SCOPE_INFINIBAND,
};

enum lp_gid_scope lp_gid_scope(const struct lp_gid *gid);
bool lp_gid_is_ipv4(const struct lp_gid *gid);

/* Folds the subnet's prefix into `hash`. */
uint64_t lp_gid_hash_prefix(uint64_t hash, const struct lp_gid *gid);

const char *lp_gid_type_name(enum lp_gid_type type);

#endif
