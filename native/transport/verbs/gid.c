#include "transport/verbs/gid.h"

#include <string.h>

#include "base/util.h"

bool lp_gid_is_ipv4(const struct lp_gid *gid)
{
    static const uint8_t mapped[12] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid->address.raw, mapped, sizeof mapped) == 0;
}

enum lp_gid_scope lp_gid_scope(const struct lp_gid *gid)
{
    const uint8_t *raw = gid->address.raw;
    switch (gid->type) {
    case LP_GID_INFINIBAND:
        return LP_SCOPE_INFINIBAND;
    case LP_GID_ROCE_V1:
        return LP_SCOPE_ROCE_V1;
    case LP_GID_ROCE_V2:
        if (lp_gid_is_ipv4(gid))
            return raw[12] == 169 && raw[13] == 254 ? LP_SCOPE_LOCAL_IPV4 : LP_SCOPE_ROUTABLE_IPV4;
        return raw[0] == 0xfe && (raw[1] & 0xc0) == 0x80 ? LP_SCOPE_LOCAL_IPV6
                                                         : LP_SCOPE_ROUTABLE_IPV6;
    default:
        return LP_SCOPE_NONE;
    }
}

uint64_t lp_gid_hash_prefix(uint64_t hash, const struct lp_gid *gid)
{
    for (int bit = 0; bit < gid->prefix_bits; bit += 8)
        hash = lp_hash(hash, gid->address.raw[bit / 8] >> LP_MAX(bit + 8 - gid->prefix_bits, 0));
    return hash;
}

const char *lp_gid_type_name(enum lp_gid_type type)
{
    switch (type) {
    case LP_GID_INFINIBAND:
        return "InfiniBand";
    case LP_GID_ROCE_V1:
        return "RoCE v1";
    case LP_GID_ROCE_V2:
        return "RoCE v2";
    default:
        return "no GID";
    }
}
