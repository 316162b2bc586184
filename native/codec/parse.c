/* Codec strings: name[:key=value]... All that is known of names and keys is in the families. */
#include <fnmatch.h>
#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "base/util.h"
#include "codec/family.h"
#include "codec/kernels/kernels.h"

enum { MAX_TEXT = 200 };

/* A normalized string, cut up. */
struct fields {
    char text[MAX_TEXT + 1];
    const char *name;
    struct field {
        const char *key, *value;
    } options[MAX_TEXT];
    int count;
};

static lpcoll_result split(const char *text, struct fields *fields)
{
    if (!lp_text_normalize(text, fields->text, sizeof fields->text))
        return lp_fail_argument("it is too long");
    char *rest = fields->text;
    fields->name = strsep(&rest, ":");
    while (rest) {
        char *value = strsep(&rest, ":");
        const char *key = strsep(&value, "=");
        fields->options[fields->count++] = (struct field){key, value ? value : ""};
    }
    return LPCOLL_SUCCESS;
}

static const struct field *find_field(const struct fields *fields, const char *key)
{
    for (int i = 0; i < fields->count; i++)
        if (strcmp(fields->options[i].key, key) == 0)
            return &fields->options[i];
    return NULL;
}

static const struct lp_option *find_option(const struct lp_family *family, const char *key)
{
    for (int i = 0; i < LP_MAX_OPTIONS && family->options[i]; i++)
        if (strcmp(family->options[i]->key, key) == 0)
            return family->options[i];
    return NULL;
}

LP_PRINTF(3, 4) static void append(char *text, size_t capacity, const char *format, ...)
{
    size_t length = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + length, capacity - length, format, arguments);
    va_end(arguments);
}

/* ---- Refusals ---- */

static lpcoll_result refuse_name(const char *name)
{
    for (const struct lp_family *const *family = lp_families; *family; family++)
        for (const struct lp_hint *hint = (*family)->hints; hint && hint->pattern; hint++)
            if (fnmatch(hint->pattern, name, 0) == 0)
                return lp_fail_argument("%s", hint->advice);
    return lp_fail_argument("the name is unknown");
}

static lpcoll_result refuse_key(const struct lp_codec *codec, const char *key)
{
    const struct lp_option *required = codec->family->required;
    for (const struct lp_family *const *family = lp_families; *family; family++)
        if (find_option(*family, key))
            return required ? lp_fail_argument("%s with %s= does not take %s=", codec->name,
                                               required->key, key)
                            : lp_fail_argument("%s does not take %s=", codec->name, key);
    return lp_fail_argument("there is no option '%s'", key);
}

/* Puts the reason that has just been recorded between the string and the valid forms. */
static lpcoll_result explain(const char *text)
{
    char names[LP_MESSAGE_BYTES / 2] = "", options[LP_MESSAGE_BYTES / 4] = "";
    for (const struct lp_family *const *family = lp_families; *family; family++) {
        append(names, sizeof names, "%s%s", *names ? ", " : "", (*family)->forms);
        for (int i = 0; i < LP_MAX_OPTIONS && (*family)->options[i]; i++) {
            const char *form = (*family)->options[i]->form;
            if (form && !strstr(options, form))
                append(options, sizeof options, "%s%s", *options ? ", " : "", form);
        }
    }
    return lp_fail_argument("invalid codec '%.*s': %s. A codec is name[:key=value]..., one of: %s; "
                            "with the options %s",
                            MAX_TEXT, text, lpcoll_last_error(), names, options);
}

/* ---- Reading ---- */

/* Sets the codec to the family's defaults, if the name is one of its own. */
static bool match(const struct lp_family *family, const char *name, struct lp_codec *codec)
{
    *codec = (struct lp_codec){
        .family = family,
        .prepass = family->prepass,
        .block = LP_DEFAULT_BLOCK,
        .coded = family != &lp_exact_family,
        .lossless = family->lossless,
        .deals = family->deals,
        .kernels = lp_kernels(),
    };
    append(codec->name, sizeof codec->name, "%s", name);
    return family->match ? family->match(name, codec) : strcmp(name, family->name) == 0;
}

static lpcoll_result choose_family(const struct fields *fields, struct lp_codec *codec)
{
    char missing[MAX_TEXT] = "";
    bool found = false;
    for (const struct lp_family *const *family = lp_families; *family; family++) {
        const struct lp_option *required = (*family)->required;
        struct lp_codec defaults;
        if (!match(*family, fields->name, &defaults))
            continue;
        if (required && !find_field(fields, required->key)) {
            append(missing, sizeof missing, "%s%s=", *missing ? " or " : "", required->key);
            continue;
        }
        *codec = defaults;
        found = true;
    }
    if (found)
        return LPCOLL_SUCCESS;
    return *missing ? lp_fail_argument("%s needs %s", fields->name, missing)
                    : refuse_name(fields->name);
}

static lpcoll_result read_options(const struct fields *fields, struct lp_codec *codec)
{
    for (int i = 0; i < fields->count; i++) {
        const struct field *field = &fields->options[i];
        const struct lp_option *option = find_option(codec->family, field->key);
        if (!option)
            return refuse_key(codec, field->key);
        if (find_field(fields, field->key) != field)
            return lp_fail_argument("%s= is given twice", field->key);
        if (!lp_option_read(option, field->value, codec))
            return lp_fail_argument("%s must be %s", field->key, option->values);
    }
    return LPCOLL_SUCCESS;
}

static void complete_name(struct lp_codec *codec, const struct lp_codec *defaults)
{
    for (int i = 0; i < LP_MAX_OPTIONS && codec->family->options[i]; i++) {
        const struct lp_option *option = codec->family->options[i];
        if (option != codec->family->required && !lp_option_differs(option, codec, defaults))
            continue;
        char value[LP_OPTION_VALUE_BYTES];
        lp_option_write(option, codec, value);
        append(codec->name, sizeof codec->name, ":%s=%s", option->key, value);
    }
}

static lpcoll_result read_codec(const char *text, uint64_t seed_mask, struct lp_codec *codec)
{
    struct fields fields = {.count = 0};
    LP_TRY(split(text, &fields));
    LP_TRY(choose_family(&fields, codec));
    const struct lp_codec defaults = *codec;
    LP_TRY(read_options(&fields, codec));

    /* A seed means nothing to a rounding that draws no random numbers. */
    codec->seed = codec->rounding == LP_NEAREST ? 0 : codec->seed ^ seed_mask;
    if (codec->family->complete)
        LP_TRY(codec->family->complete(codec));
    if (lp_codec_bound(codec, LPCOLL_FLOAT64, LP_TILE_VALUES) > LP_TILE_MAX_BYTES)
        return lp_fail_argument("it would take more bits than float64 does");

    complete_name(codec, &defaults);
    codec->digest = lp_hash_text(0, codec->name);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_codec_parse_reseeded(const char *text, uint64_t mask, struct lp_codec *codec)
{
    LP_TRY(lp_kernels_check());
    if (!text)
        return lp_fail_argument("the codec is NULL; name one, such as \"int8\"");

    /* "4.5" must mean the same whatever locale the program has set. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return lp_fail_errno("cannot load the C locale");
    locale_t callers = uselocale(plain);
    struct lp_codec parsed = lp_exact_codec;
    lpcoll_result result = read_codec(text, mask, &parsed);
    uselocale(callers);
    freelocale(plain);
    if (result != LPCOLL_SUCCESS)
        return explain(text);
    *codec = parsed;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_codec_parse(const char *text, struct lp_codec *codec)
{
    return lp_codec_parse_reseeded(text, 0, codec);
}
