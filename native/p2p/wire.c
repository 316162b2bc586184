#include "p2p/wire.h"

#include <stdlib.h>
#include <string.h>

#include "base/environment.h"

enum { DEFAULT_EARLY_MIB = 128, MOST_EARLY_MIB = 1 << 20 };

lpcoll_result lp_p2p_read_early_bytes(uint64_t *bytes)
{
    const char *setting = lp_option_or_environment(NULL, "LPCOLL_EARLY_MIB");
    long mebibytes = setting ? lp_parse_number(setting, MOST_EARLY_MIB) : DEFAULT_EARLY_MIB;
    if (mebibytes < 0)
        return lp_fail_argument("LPCOLL_EARLY_MIB is '%s'; it must be a number from 0 to %d",
                                setting, MOST_EARLY_MIB);
    *bytes = (uint64_t)mebibytes << 20;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_p2p_wire_init(struct lp_p2p_wire *wire, const struct lp_engine *engine)
{
    int size = engine->topology.size;
    uint64_t bytes = 0;
    LP_TRY(lp_p2p_read_early_bytes(&bytes));
    /* Equal shares, so that no sender can take another's. */
    uint64_t share = LP_MAX(bytes / (uint64_t)(size - 1), LP_P2P_FIRST_CREDIT);
    wire->credit = lp_allocate((size_t)size, sizeof *wire->credit);
    if (!wire->credit)
        return LPCOLL_ERROR_SYSTEM;
    for (int peer = 0; peer < size; peer++)
        wire->credit[peer] = (struct lp_p2p_credit){LP_P2P_FIRST_CREDIT, LP_P2P_FIRST_CREDIT,
                                                    .owed = share - LP_P2P_FIRST_CREDIT};
    return lp_p2p_links_init(&wire->links, engine);
}

void lp_p2p_wire_close(struct lp_p2p_wire *wire)
{
    lp_p2p_links_close(&wire->links);
    free(wire->credit);
}

lpcoll_result lp_p2p_wire_acquire(struct lp_p2p_wire *wire, int peer, struct lp_p2p_header header,
                                  size_t body_bytes, void **body)
{
    void *frame = NULL;
    LP_TRY(lp_link_acquire(&wire->links.set, peer, sizeof header + body_bytes, &frame));
    struct lp_p2p_credit *credit = &wire->credit[peer];
    header.credit = (uint32_t)LP_MIN(credit->owed, UINT32_MAX);
    credit->owed -= header.credit;
    credit->peers += header.credit;
    memcpy(frame, &header, sizeof header);
    *body = (char *)frame + sizeof header;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_p2p_wire_commit(struct lp_p2p_wire *wire, int peer, size_t body_bytes,
                                 const struct lp_iovec *iovec)
{
    return lp_link_commit(&wire->links.set, peer, sizeof(struct lp_p2p_header) + body_bytes, iovec);
}

lpcoll_result lp_p2p_wire_write(struct lp_p2p_wire *wire, int peer, struct lp_p2p_header header)
{
    LP_TRY(lp_p2p_wire_acquire(wire, peer, header, 0, &(void *){NULL}));
    return lp_p2p_wire_commit(wire, peer, 0, NULL);
}

_Static_assert(sizeof(struct lp_p2p_header) <= LP_FRAME_HEAD_BYTES, "a peek shows the header");

static lpcoll_result read_header(int peer, struct lp_bytes frame, struct lp_p2p_header *header)
{
    if (frame.size < sizeof *header)
        return lp_p2p_malformed(peer);
    memcpy(header, frame.data, sizeof *header);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_p2p_wire_receive(struct lp_p2p_wire *wire, int peer, struct lp_p2p_header *header,
                                  struct lp_bytes *body, bool *progressed)
{
    struct lp_bytes frame = {NULL, 0};
    LP_TRY(lp_p2p_links_receive(&wire->links, peer, &frame, progressed));
    LP_TRY(read_header(peer, frame, header));
    *body = lp_bytes_after(frame, sizeof *header);
    wire->credit[peer].own += header->credit;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_p2p_wire_peek(struct lp_p2p_wire *wire, int peer, struct lp_p2p_header *header,
                               size_t *body_bytes, bool *progressed)
{
    struct lp_bytes frame = {NULL, 0};
    LP_TRY(lp_p2p_links_peek(&wire->links, peer, &frame, progressed));
    LP_TRY(read_header(peer, frame, header));
    *body_bytes = frame.size - sizeof *header;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_p2p_wire_receive_into(struct lp_p2p_wire *wire, int peer,
                                       const struct lp_p2p_header *header, char *target,
                                       uint64_t room, size_t *bytes, bool *progressed)
{
    struct lp_scatter scatter = {
        .count = 1, .ahead = room - *bytes, .streams = room >= LP_LEAST_STREAMED_BYTES};
    scatter.at[0] = (struct lp_scatter_part){sizeof *header, *bytes, target};
    LP_TRY(lp_p2p_links_receive_into(&wire->links, peer, &scatter, progressed));
    *bytes += scatter.ahead;
    wire->credit[peer].own += header->credit;
    return lp_link_release(&wire->links.set, peer);
}

lpcoll_result lp_p2p_malformed(int peer)
{
    return lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d sent a malformed message", peer);
}
