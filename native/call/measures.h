/* Sums of squares from which the training adapters judge a codec, for each array of a call. */
#ifndef LP_CALL_MEASURES_H
#define LP_CALL_MEASURES_H

/* One rank's share: added over the ranks, they count each input, rounding and result once. Only
 * lossy arrays are measured. */
struct lp_measures {
    double input; /* as the caller gave it, without a residual */
    /* The rest are in the result's units. */
    double partial_error; /* from rounding inputs and partial sums */
    double result_error;
    double result; /* before it was rounded */
};

static inline void lp_measures_add(struct lp_measures *sum, struct lp_measures term)
{
    sum->input += term.input;
    sum->partial_error += term.partial_error;
    sum->result_error += term.result_error;
    sum->result += term.result;
}

#endif
