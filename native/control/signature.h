/* What ranks must agree on in a call, in a form that can be sent and put into words. */
#ifndef LP_CONTROL_SIGNATURE_H
#define LP_CONTROL_SIGNATURE_H

#include <stddef.h>
#include <stdint.h>

struct lp_signature {
    uint64_t call; /* set-up is call 0 */
    uint64_t hash; /* of all that is below, for every array; equal hashes mean equal calls */
    uint64_t arrays;
    uint64_t count; /* elements in all arrays */
    uint64_t keys;  /* as in lp_arguments */
    int64_t root;   /* or -1 */
    char collective[16];
    char op[8];
    char algorithm[16];
    char dtype[24]; /* these two are the first array's */
    char codec[112];
};

/* Ends the strings of a signature that came from a peer. */
void lp_signature_terminate(struct lp_signature *signature);

/* Such as "allreduce of 1000 float32 (sum, int8, direct)". */
void lp_signature_describe(const struct lp_signature *signature, char *text, size_t bytes);

/* Names both ranks, and both values of the first thing on which they differ. */
void lp_signature_contrast(int rank_a, const struct lp_signature *a, int rank_b,
                           const struct lp_signature *b, char *text, size_t bytes);

#endif
