/* Codec strings: name[:key=value]... */
#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "codec/family.h"
#include "codec/kernels/kernels.h"

static const struct lp_family *const families[] = {
    &lp_integer_family,
    &lp_minifloat_family,
    &lp_adaptive_family,
};

enum { DEFAULT_BLOCK = 64, MAX_REFINE = 7, MAX_TEXT = 200, VALUE_BYTES = 32 };

static const char *const rounding_names[] = {"nearest", "stochastic", "dither"};
static const char *const scaling_names[] = {
    [LP_SCALE_BLOCK] = "block", [LP_SCALE_APS] = "aps", [LP_SCALE_NONE] = "none"};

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

static bool read_integer(const char *text, uint64_t least, uint64_t most, uint64_t *number)
{
    if (!*text || text[strspn(text, "0123456789")])
        return false;
    errno = 0;
    *number = strtoull(text, NULL, 10);
    return errno == 0 && *number >= least && *number <= most;
}

static bool read_real(const char *text, double *number)
{
    if (!*text || text[strspn(text, "0123456789.eE+-")])
        return false;
    char *end;
    *number = strtod(text, &end);
    return *end == '\0';
}

static int find_word(const char *text, const char *const *words, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (words[i] && strcmp(text, words[i]) == 0)
            return (int)i;
    return -1;
}

/* The shortest text that reads back as `number`. */
static void write_real(double number, char *text)
{
    for (int digits = 2; digits <= 17; digits++) {
        snprintf(text, VALUE_BYTES, "%.*g", digits, number);
        if (strtod(text, NULL) == number)
            return;
    }
}

static bool read_option(unsigned option, const char *text, struct lp_codec *codec)
{
    uint64_t number = 0;
    bool valid;
    int word;
    switch (option) {
    case LP_OPTION_BITS:
        return read_real(text, &codec->bits) && codec->bits >= 2 && codec->bits <= 12;
    case LP_OPTION_TOL:
        return read_real(text, &codec->tolerance) && codec->tolerance > 0 && codec->tolerance < 1;
    case LP_OPTION_BLOCK:
        valid = read_integer(text, LP_GROUP, LP_TILE_VALUES, &number);
        codec->block = (uint32_t)number;
        return valid && LP_TILE_VALUES % number == 0;
    case LP_OPTION_SCALE:
        word = find_word(text, scaling_names, LP_LENGTH(scaling_names));
        codec->scaling = (enum lp_scaling)word;
        return word >= 0;
    case LP_OPTION_ROUNDING:
        word = find_word(text, rounding_names, LP_LENGTH(rounding_names));
        codec->rounding = (enum lp_rounding)word;
        return word >= 0;
    case LP_OPTION_SEED:
        return read_integer(text, 0, UINT64_MAX, &codec->seed);
    default:
        valid = read_integer(text, 0, MAX_REFINE, &number);
        codec->refine = (int)number;
        return valid;
    }
}

/* Leaves `text` empty if the option has its default value. */
static void write_option(unsigned option, const struct lp_codec *codec,
                         const struct lp_codec *defaults, char *text)
{
    *text = '\0';
    if (option == LP_OPTION_BITS && codec->bits > 0)
        write_real(codec->bits, text);
    else if (option == LP_OPTION_TOL && codec->tolerance > 0)
        write_real(codec->tolerance, text);
    else if (option == LP_OPTION_BLOCK && codec->block != defaults->block)
        snprintf(text, VALUE_BYTES, "%" PRIu32, codec->block);
    else if (option == LP_OPTION_SCALE && codec->scaling != defaults->scaling)
        snprintf(text, VALUE_BYTES, "%s", scaling_names[codec->scaling]);
    else if (option == LP_OPTION_ROUNDING && codec->rounding != LP_NEAREST)
        snprintf(text, VALUE_BYTES, "%s", rounding_names[codec->rounding]);
    else if (option == LP_OPTION_SEED && codec->seed && codec->rounding != LP_NEAREST)
        snprintf(text, VALUE_BYTES, "%" PRIu64, codec->seed);
    else if (option == LP_OPTION_REFINE && codec->refine)
        snprintf(text, VALUE_BYTES, "%d", codec->refine);
}

/* In the order of canonical names. */
static const struct {
    unsigned option;
    const char *key, *values;
} options[] = {
    {LP_OPTION_BITS, "bits", "a number from 2 to 12"},
    {LP_OPTION_TOL, "tol", "a number above 0 and below 1"},
    {LP_OPTION_BLOCK, "block", "a power of two from 16 to 16384"},
    {LP_OPTION_SCALE, "scale", "block, aps or none"},
    {LP_OPTION_ROUNDING, "rounding", "nearest, stochastic or dither"},
    {LP_OPTION_SEED, "seed", "an integer from 0 to 2^64 - 1"},
    {LP_OPTION_REFINE, "refine", "an integer from 0 to 7"},
};

static void append(char *text, size_t capacity, const char *more)
{
    strncat(text, more, capacity - strlen(text) - 1);
}

/* Puts the reason that has just been recorded between the string and the valid forms. */
static lpcoll_result explain(const char *text)
{
    char forms[256] = "exact";
    for (size_t i = 0; i < LP_LENGTH(families); i++) {
        append(forms, sizeof forms, ", ");
        append(forms, sizeof forms, families[i]->forms);
    }
    return lp_fail_argument("invalid codec '%.*s': %s. A codec is name[:key=value]..., one of: %s; "
                            "with the options block=N, scale=aps|none, "
                            "rounding=nearest|stochastic|dither, seed=N and refine=K",
                            MAX_TEXT, text, lpcoll_last_error(), forms);
}

static lpcoll_result read_field(char *field, unsigned allowed, unsigned *given,
                                struct lp_codec *codec)
{
    const char *key = strsep(&field, "=");
    for (size_t i = 0; i < LP_LENGTH(options); i++) {
        unsigned option = options[i].option;
        if (strcmp(key, options[i].key) != 0)
            continue;
        if (!(allowed & option))
            return lp_fail_argument("%s does not take %s=", codec->name, key);
        if (*given & option)
            return lp_fail_argument("%s= is given twice", key);
        *given |= option;
        if (!field || !read_option(option, field, codec))
            return lp_fail_argument("%s must be %s", key, options[i].values);
        return LPCOLL_SUCCESS;
    }
    return lp_fail_argument("there is no option '%s'", key);
}

static lpcoll_result check_combination(const struct lp_codec *codec, unsigned allowed,
                                       unsigned given)
{
    if ((allowed & LP_OPTION_BITS) && !(given & (LP_OPTION_BITS | LP_OPTION_TOL)))
        return lp_fail_argument("%s needs bits= or tol=", codec->name);
    if (codec->tolerance > 0 && (codec->bits > 0 || codec->refine))
        return lp_fail_argument("tol= chooses the bits itself, so it excludes bits= and refine=");
    bool has_no_scales = codec->scaling == LP_SCALE_APS || codec->scaling == LP_SCALE_NONE;
    if (has_no_scales && ((given & LP_OPTION_BLOCK) || codec->refine))
        return lp_fail_argument(
            "scale=%s has no scale per block, so it excludes block= and refine=",
            scaling_names[codec->scaling]);
    if (lp_codec_bound(codec, LPCOLL_FLOAT64, LP_TILE_VALUES) > LP_TILE_MAX_BYTES)
        return lp_fail_argument("refine=%d would take more bits than float64 does", codec->refine);
    return LPCOLL_SUCCESS;
}

static void complete_name(struct lp_codec *codec, const struct lp_codec *defaults)
{
    for (size_t i = 0; i < LP_LENGTH(options); i++) {
        char value[VALUE_BYTES];
        write_option(options[i].option, codec, defaults, value);
        const char *parts[] = {":", options[i].key, "=", value};
        for (size_t part = 0; *value && part < LP_LENGTH(parts); part++)
            append(codec->name, sizeof codec->name, parts[part]);
    }
}

static lpcoll_result read_codec(const char *text, struct lp_codec *codec)
{
    char copy[MAX_TEXT + 1] = "";
    if (strlen(text) > MAX_TEXT)
        return lp_fail_argument("it is too long");
    append(copy, sizeof copy, text);
    char *rest = copy;
    const char *name = strsep(&rest, ":");
    append(codec->name, sizeof codec->name, name);

    unsigned allowed = 0, given = 0;
    codec->exact = strcmp(name, "exact") == 0;
    for (size_t i = 0; !codec->exact && !allowed; i++) {
        if (i == LP_LENGTH(families))
            return lp_fail_argument("the name is unknown");
        codec->family = families[i];
        allowed = codec->family->match(name, codec);
    }

    struct lp_codec defaults = *codec;
    while (rest)
        LP_TRY(read_field(strsep(&rest, ":"), allowed, &given, codec));
    LP_TRY(check_combination(codec, allowed, given));
    if (given)
        complete_name(codec, &defaults);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_codec_parse(const char *text, struct lp_codec *codec)
{
    LP_TRY(lp_kernels_check());
    if (!text)
        return lp_fail_argument("the codec is NULL; name one, such as \"int8\"");
    struct lp_codec parsed = {.block = DEFAULT_BLOCK, .kernels = lp_kernels()};

    /* "4.5" must mean the same whatever locale the program has set. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return lp_fail_errno("cannot load the C locale");
    locale_t callers = uselocale(plain);
    lpcoll_result result = read_codec(text, &parsed);
    uselocale(callers);
    freelocale(plain);
    if (result != LPCOLL_SUCCESS)
        return explain(text);

    parsed.aps = parsed.scaling == LP_SCALE_APS;
    parsed.prepass = parsed.aps ? &lp_aps_prepass : NULL;
    parsed.coded = !parsed.exact;
    parsed.lossless = parsed.exact;
    parsed.digest = lp_hash_text(0, parsed.name);
    *codec = parsed;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_codec_canonical(const char *text, char *name, size_t capacity)
{
    struct lp_codec codec;
    LP_TRY(lp_codec_parse(text, &codec));
    snprintf(name, capacity, "%s", codec.name);
    return LPCOLL_SUCCESS;
}
