#include "codec/option.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "codec/kernels/kernels.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a field is a uint64_t's first bytes");

const struct lp_option lp_bits_option = {
    .key = "bits",
    .values = "a number from 2 to 12",
    .field = LP_FIELD(bits),
    .kind = LP_REAL,
    .least = 2,
    .most = 12,
};

const struct lp_option lp_result_bits_option = {
    .key = "result_bits",
    .form = "result_bits=R",
    .values = "a number from 2 to 12",
    .field = LP_FIELD(result_bits),
    .kind = LP_REAL,
    .least = 2,
    .most = 12,
};

const struct lp_option lp_block_option = {
    .key = "block",
    .form = "block=N",
    .values = "a power of two from 16 to 16384",
    .field = LP_FIELD(block),
    .kind = LP_POWER_OF_TWO,
    .least = LP_GROUP,
    .most = LP_TILE_VALUES,
};

const struct lp_option lp_rounding_option = {
    .key = "rounding",
    .form = "rounding=nearest|stochastic|dither",
    .values = "nearest, stochastic or dither",
    .field = LP_FIELD(rounding),
    .kind = LP_WORD,
    .most = LP_DITHER,
    .words = (const char *const[]){"nearest", "stochastic", "dither"},
};

const struct lp_option lp_seed_option = {
    .key = "seed",
    .form = "seed=N",
    .values = "an integer from 0 to 2^64 - 1",
    .field = LP_FIELD(seed),
    .kind = LP_INTEGER,
    .most = 0x1p64,
};

const struct lp_option lp_refine_option = {
    .key = "refine",
    .form = "refine=K",
    .values = "an integer from 0 to 7",
    .field = LP_FIELD(refine),
    .kind = LP_INTEGER,
    .most = 7,
};

union value {
    double real;
    uint64_t integer;
};

static bool read_real(const struct lp_option *option, const char *text, double *number)
{
    if (!*text || text[strspn(text, "0123456789.e+-")])
        return false;
    char *end;
    *number = strtod(text, &end);
    if (*end)
        return false;
    if (option->kind == LP_OPEN_REAL)
        return *number > option->least && *number < option->most;
    return *number >= option->least && *number <= option->most;
}

static bool read_integer(const struct lp_option *option, const char *text, uint64_t *number)
{
    if (!*text || text[strspn(text, "0123456789")])
        return false;
    errno = 0;
    *number = strtoull(text, NULL, 10);
    if (errno || (double)*number < option->least || (double)*number > option->most)
        return false;
    return option->kind != LP_POWER_OF_TWO || __builtin_popcountll(*number) == 1;
}

static bool read_word(const struct lp_option *option, const char *text, uint64_t *index)
{
    for (*index = 0; *index <= (uint64_t)option->most; ++*index)
        if (option->words[*index] && strcmp(text, option->words[*index]) == 0)
            return true;
    return false;
}

static bool is_real(const struct lp_option *option)
{
    return option->kind == LP_REAL || option->kind == LP_OPEN_REAL;
}

bool lp_option_read(const struct lp_option *option, const char *text, struct lp_codec *codec)
{
    union value value;
    bool valid = is_real(option)           ? read_real(option, text, &value.real)
                 : option->kind == LP_WORD ? read_word(option, text, &value.integer)
                                           : read_integer(option, text, &value.integer);
    if (valid)
        memcpy((char *)codec + option->field.offset, &value, option->field.size);
    return valid;
}

/* The shortest text that reads back as `number`, but 100 and not 1e+02. */
static void write_real(double number, char *text)
{
    for (int digits = 2; digits <= 17; digits++) {
        snprintf(text, LP_OPTION_VALUE_BYTES, "%.*g", digits, number);
        if (strtod(text, NULL) == number && (number >= 1e6 || !strchr(text, '+')))
            return;
    }
}

static union value value_of(const struct lp_option *option, const struct lp_codec *codec)
{
    union value value = {.integer = 0};
    memcpy(&value, (const char *)codec + option->field.offset, option->field.size);
    return value;
}

void lp_option_write(const struct lp_option *option, const struct lp_codec *codec,
                     char text[LP_OPTION_VALUE_BYTES])
{
    union value value = value_of(option, codec);
    if (is_real(option))
        write_real(value.real, text);
    else if (option->kind == LP_WORD)
        snprintf(text, LP_OPTION_VALUE_BYTES, "%s", option->words[value.integer]);
    else
        snprintf(text, LP_OPTION_VALUE_BYTES, "%" PRIu64, value.integer);
}

bool lp_option_differs(const struct lp_option *option, const struct lp_codec *a,
                       const struct lp_codec *b)
{
    return value_of(option, a).integer != value_of(option, b).integer;
}
