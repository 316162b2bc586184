#include "codec/family.h"

#include <string.h>

#include "base/util.h"
#include "codec/arith.h"

#define ADDRESS(row) &(row),
const struct lp_family *const lp_families[] = {LP_FAMILIES(ADDRESS) NULL};

size_t lp_codec_bound(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    return codec->family->tile->bound(codec, wide, count);
}

size_t lp_family_expected_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    const struct lp_tile_coder *coder = codec->family->tile;
    return (coder->expected_bytes ? coder->expected_bytes : coder->bound)(codec, wide, count);
}

size_t lp_codec_expected_bytes(const struct lp_codec *codec, lpcoll_dtype wide, size_t count)
{
    const struct lp_tile_coder *coder = codec->family->tile;
    size_t bound = coder->bound(codec, wide, count);
    size_t expected = coder->expected_bytes ? coder->expected_bytes(codec, wide, count) : bound;
    return LP_MIN(expected, bound);
}

size_t lp_codec_encode(const struct lp_codec *codec, const struct lp_tile *tile, const void *values,
                       void *payload, double *squared_error)
{
    return codec->family->tile->encode(codec, tile, values, payload, squared_error);
}

bool lp_codec_decode(const struct lp_codec *codec, const struct lp_tile *tile, const void *payload,
                     size_t bytes, const void *addend, void *out)
{
    return codec->family->tile->decode(codec, tile, payload, bytes, addend, out);
}

void lp_deliver(lpcoll_dtype wide, const void *decoded, const void *addend, void *out, size_t count)
{
    if (addend)
        lp_combine(wide, LPCOLL_SUM, addend, decoded, out, count);
    else
        memcpy(out, decoded, count * lp_dtype_info(wide)->size);
}

int lp_read_digits(const char **text)
{
    size_t length = strspn(*text, "0123456789");
    if (length < 1 || length > 2 || (length == 2 && **text == '0'))
        return -1;
    int number = 0;
    while (length--)
        number = 10 * number + (*(*text)++ - '0');
    return number;
}
