/* What a rank's work takes with today's code, for predictions. */
#ifndef LP_SIM_PRICES_H
#define LP_SIM_PRICES_H

#include "codec/codec.h"
#include "schedule/profile.h"

/* In seconds of one core. Measured by bench/model_prices.py, and pool_frame by serial_share.sh. The
 * codecs' are in their rows. */
struct lp_prices {
    double moved_byte;      /* copied or added, into or out of a frame */
    double socket_byte;     /* at one end of a TCP connection */
    double converted_value; /* between a 16-bit array and float32 */
    double frame;           /* at one end, in shared memory or over verbs */
    double socket_frame;    /* the same over TCP */
    double pool_frame;      /* besides, to hand its piece to another thread and take it back */
    double pool_slowdown;   /* the factor by which work takes longer when threads share it */
};

extern const struct lp_prices lp_prices;

/* One array, and how the ranks work on it. */
struct lp_priced_call {
    const struct lp_profile *profile;
    const struct lp_codec *codec;
    lpcoll_dtype dtype;
    double values;
    double rounded_bytes; /* as in lp_workload */
    int threads;
    double rails; /* of a rank */
    bool over_rdma;
    bool offloaded; /* a GPU holds the array, and encodes, adds and decodes */
};

struct lp_rank_work {
    double serial;   /* seconds of the thread that serves the network */
    double parallel; /* seconds that any thread can take */
    double memory_bytes;
};

/* The size of so many typical values, under a codec that does not round. */
double lp_lossless_bytes(const struct lp_codec *codec, lpcoll_dtype dtype, double values);

/* The size of the whole array, in the average message of that kind. */
double lp_message_bytes_of(const struct lp_priced_call *call, enum lp_op_kind kind);

/* For `fraction` of the array in each message. */
struct lp_rank_work lp_price_load(const struct lp_priced_call *call, const struct lp_load *load,
                                  double fraction);

/* All the work, spread evenly over the threads; and the longer of that and the serial part. */
double lp_shared_seconds(struct lp_rank_work work, int threads);
double lp_rank_seconds(struct lp_rank_work work, int threads);

#endif
