/* The key=value options of codec strings. Each is one row, which a family lists. */
#ifndef LP_CODEC_OPTION_H
#define LP_CODEC_OPTION_H

#include <stddef.h>

#include "codec/codec.h"

enum lp_option_kind {
    LP_REAL,         /* a double from `least` to `most` */
    LP_OPEN_REAL,    /* a double above `least` and below `most` */
    LP_INTEGER,      /* of 32 or 64 bits, from `least` to `most` */
    LP_POWER_OF_TWO, /* likewise */
    LP_WORD,         /* an enum up to `most`, which indexes `words` */
};

/* Its default is what the field holds once the family has matched the name. */
struct lp_option {
    const char *key;
    const char *form, *values; /* for error messages: "block=N", "a power of two from..." */
    struct {
        size_t offset, size;
    } field; /* see LP_FIELD */
    enum lp_option_kind kind;
    double least, most;
    const char *const *words; /* NULL for a value that users cannot choose */
};

#define LP_FIELD(member)                                                                           \
    {                                                                                              \
        offsetof(struct lp_codec, member), sizeof(((struct lp_codec *)0)->member)                  \
    }

/* Those that several families take. */
extern const struct lp_option lp_bits_option, lp_result_bits_option, lp_block_option,
    lp_rounding_option, lp_seed_option, lp_refine_option;

enum { LP_OPTION_VALUE_BYTES = 32 };

/* These two need the C locale. Reading returns false for a value that the option does not have. */
bool lp_option_read(const struct lp_option *option, const char *text, struct lp_codec *codec);
void lp_option_write(const struct lp_option *option, const struct lp_codec *codec,
                     char text[LP_OPTION_VALUE_BYTES]);

bool lp_option_differs(const struct lp_option *option, const struct lp_codec *a,
                       const struct lp_codec *b);

#endif
