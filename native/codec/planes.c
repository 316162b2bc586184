/* A plane is packed, which drops the bits that never vary, or has a Rice code of each byte's
 * distance from the centre of its block. The Rice code's low bits and unary parts lie in separate
 * streams, so that neither depends on the other and vectors can work on both. */
#include "codec/planes.h"

#include <string.h>

#include "base/util.h"

/* A plane starts with PACKED, or with RICE + k. */
enum { PACKED, RICE };
enum { MAX_K = 7, SAMPLED_BLOCKS = 4 };

static size_t bit_bytes(size_t count)
{
    return lp_divide_up(count, 8);
}

static size_t blocks_in(size_t count)
{
    return lp_divide_up(count, LP_PLANE_BLOCK);
}

/* These three sizes leave out the first byte. */
static size_t packed_bytes(uint8_t varying, size_t count)
{
    return varying == UINT8_MAX ? 1 + count
                                : 2 + (size_t)__builtin_popcount(varying) * bit_bytes(count);
}

static size_t bytes_before_unary(int k, size_t count)
{
    return blocks_in(count) + (size_t)k * bit_bytes(count);
}

static size_t rice_bytes(int k, size_t high_sum, size_t count)
{
    return bytes_before_unary(k, count) + bit_bytes(count + high_sum);
}

/* ---- Writing ---- */

static int choose_k(size_t sum, size_t count)
{
    int k = 0;
    while (k < MAX_K && sum + count / 2 > count << (k + 1))
        k++;
    return k;
}

/* Mantissas look random, and a few blocks show that at a fraction of the cost. */
static bool looks_random(const struct lp_plane_coder *coder, const uint8_t *plane)
{
    size_t step = coder->count / LP_PLANE_BLOCK / SAMPLED_BLOCKS * LP_PLANE_BLOCK;
    for (size_t i = 0; step && i < SAMPLED_BLOCKS; i++) {
        uint8_t centre;
        size_t sum =
            coder->kernels->centre(plane + i * step, LP_PLANE_BLOCK, &centre, coder->room->symbols);
        if (sum < 80 * LP_PLANE_BLOCK) /* at that mean, a symbol takes nearly 8 bits */
            return false;
    }
    return step > 0;
}

static uint8_t *put_packed(const struct lp_plane_coder *coder, uint8_t *plane, uint8_t varying,
                           uint8_t *at)
{
    *at++ = PACKED;
    *at++ = varying;
    if (varying == UINT8_MAX)
        return (uint8_t *)memcpy(at, plane, coder->count) + coder->count;
    *at++ = plane[0] & ~varying;
    return coder->kernels->put_bits(plane, coder->count, varying, at);
}

static uint8_t *put_plane(const struct lp_plane_coder *coder, uint8_t *plane, uint8_t *at,
                          const uint8_t *limit, const void *upcoming)
{
    const struct lp_kernels *kernels = coder->kernels;
    size_t count = coder->count;
    uint8_t varying = kernels->varying_bits(plane, count);
    size_t packed = packed_bytes(varying, count);
    if (__builtin_popcount(varying) > 1 && !looks_random(coder, plane)) {
        uint8_t centres[LP_TILE_VALUES / LP_PLANE_BLOCK], *symbols = coder->room->symbols;
        int k = choose_k(kernels->centre(plane, count, centres, symbols), count);
        size_t rice = rice_bytes(k, kernels->sum_high_bits(symbols, count, k), count);
        if (rice < packed) {
            if ((ptrdiff_t)rice >= limit - at)
                return NULL;
            *at++ = (uint8_t)(RICE + k);
            memcpy(at, centres, blocks_in(count));
            at = kernels->put_bits(symbols, count, (uint8_t)((1 << k) - 1), at + blocks_in(count));
            return kernels->put_unary(symbols, count, k, at, upcoming);
        }
    }
    return (ptrdiff_t)packed < limit - at ? put_packed(coder, plane, varying, at) : NULL;
}

uint8_t *lp_planes_put(const struct lp_plane_coder *coder, enum lp_transform transform,
                       const void *values, uint8_t *at, const uint8_t *limit)
{
    if (at >= limit)
        return NULL;
    *at++ = (uint8_t)transform;
    coder->kernels->split_planes(values, coder->size, coder->count, transform,
                                 coder->room->planes[0]);
    const void *upcoming = lp_address_after(values, coder->size * coder->count);
    for (size_t i = 0; at && i < coder->size; i++)
        at = put_plane(coder, coder->room->planes[i], at, limit, upcoming);
    return at;
}

/* ---- Reading ---- */

/* Returns NULL if the plane is malformed or goes beyond `end`. */
static const uint8_t *find_plane_end(const struct lp_plane_coder *coder, const uint8_t *at,
                                     const uint8_t *end)
{
    if (end - at < 2 || at[0] > RICE + MAX_K)
        return NULL;
    size_t bytes = 1 + (at[0] == PACKED ? packed_bytes(at[1], coder->count)
                                        : bytes_before_unary(at[0] - RICE, coder->count));
    if (bytes > (size_t)(end - at))
        return NULL;
    return at[0] == PACKED ? at + bytes
                           : coder->kernels->find_unary_end(at + bytes, end, coder->count);
}

/* Returns where its bytes are: in `plane`, or in the payload. */
static const uint8_t *get_plane(const struct lp_plane_coder *coder, const uint8_t *at,
                                const uint8_t *end, uint8_t *plane, const void *upcoming)
{
    const struct lp_kernels *kernels = coder->kernels;
    size_t count = coder->count;
    if (at[0] == PACKED && at[1] == UINT8_MAX)
        return at + 2;
    if (at[0] == PACKED) {
        memset(plane, at[2], count);
        kernels->get_bits(at + 3, count, at[1], plane);
        return plane;
    }
    int k = at[0] - RICE;
    const uint8_t *centres = at + 1;
    kernels->get_unary(centres + bytes_before_unary(k, count), end, count, k, plane, upcoming);
    kernels->get_bits(centres + blocks_in(count), count, (uint8_t)((1 << k) - 1), plane);
    kernels->uncentre(plane, count, centres);
    return plane;
}

bool lp_planes_get(const struct lp_plane_coder *coder, const uint8_t *at, const uint8_t *end,
                   void *out)
{
    if (at == end || *at > LP_TRANSFORM_SIGNED)
        return false;
    const uint8_t *starts[sizeof(uint64_t) + 1] = {at + 1}, *planes[sizeof(uint64_t)];
    for (size_t i = 0; i < coder->size; i++) {
        starts[i + 1] = find_plane_end(coder, starts[i], end);
        if (!starts[i + 1])
            return false;
    }
    if (starts[coder->size] != end)
        return false;
    if (!out)
        return true;
    for (size_t i = 0; i < coder->size; i++)
        planes[i] = get_plane(coder, starts[i], starts[i + 1], coder->room->planes[i], out);
    coder->kernels->join_planes(planes, coder->size, coder->count, *at, out);
    return true;
}
