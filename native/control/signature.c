#include "control/signature.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"

void lp_signature_terminate(struct lp_signature *signature)
{
    signature->collective[sizeof signature->collective - 1] = '\0';
    signature->op[sizeof signature->op - 1] = '\0';
    signature->algorithm[sizeof signature->algorithm - 1] = '\0';
    signature->dtype[sizeof signature->dtype - 1] = '\0';
    signature->codec[sizeof signature->codec - 1] = '\0';
}

void lp_signature_describe(const struct lp_signature *signature, char *text, size_t bytes)
{
    if (signature->arrays == 0)
        snprintf(text, bytes, "%s", signature->collective);
    else
        snprintf(text, bytes, "%s of %" PRIu64 " %s (%s, %s, %s)", signature->collective,
                 signature->count, signature->dtype, signature->op, signature->codec,
                 signature->algorithm);
}

void lp_signature_contrast(int rank_a, const struct lp_signature *a, int rank_b,
                           const struct lp_signature *b, char *text, size_t bytes)
{
    if (a->keys != b->keys && strcmp(a->collective, b->collective) == 0) {
        snprintf(text, bytes,
                 "ranks disagree on the keys in call %" PRIu64
                 ": rank %d and rank %d differ in the "
                 "keys of their arrays, or in which of them are tied",
                 a->call, rank_a, rank_b);
        return;
    }
    char numbers[6][24];
    const uint64_t values[] = {a->arrays, b->arrays,         a->count,
                               b->count,  (uint64_t)a->root, (uint64_t)b->root};
    for (size_t i = 0; i < LP_LENGTH(values); i++)
        snprintf(numbers[i], sizeof numbers[i], "%" PRIu64, values[i]);

    /* The algorithm comes last, because "auto" makes it follow from the others. */
    const char *const fields[][3] = {
        {"collective", a->collective, b->collective},
        {"number of arrays", numbers[0], numbers[1]},
        {"dtype", a->dtype, b->dtype},
        {"count", numbers[2], numbers[3]},
        {"root", numbers[4], numbers[5]},
        {"op", a->op, b->op},
        {"codec", a->codec, b->codec},
        {"algorithm", a->algorithm, b->algorithm},
    };
    for (size_t i = 0; i < LP_LENGTH(fields); i++) {
        if (strcmp(fields[i][1], fields[i][2]) != 0) {
            snprintf(text, bytes,
                     "ranks disagree on the %s in call %" PRIu64 ": rank %d has %s, rank %d has %s",
                     fields[i][0], a->call, rank_a, fields[i][1], rank_b, fields[i][2]);
            return;
        }
    }
    snprintf(text, bytes,
             "ranks disagree in call %" PRIu64 ": the arrays of rank %d and rank %d differ in "
             "their counts, dtypes, codecs or bases",
             a->call, rank_a, rank_b);
}
