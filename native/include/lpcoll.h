/** @file
 * lpcoll: collective communication with quantized payloads.
 *
 * Every function that can fail returns an lpcoll_result and leaves the details in
 * lpcoll_last_error().
 *
 * A program keeps working with later libraries, without being compiled again. Enum values never
 * change. lpcoll_options and the statistics begin with their size, which their `_INIT` macros set,
 * and grow only at the end. The library accepts the size of every earlier release: it gives the
 * options that the program lacks their defaults, and writes only the statistics that it has.
 * It ignores the fields of a later release. A size of 0, or one that ends within a field, is an
 * LPCOLL_ERROR_ARGUMENT. lpcoll_array has no size, and never grows. */
#ifndef LPCOLL_H
#define LPCOLL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** @defgroup version Version
 * The macros give the version of this header.
 * @{ */

#define LPCOLL_VERSION_MAJOR 0
#define LPCOLL_VERSION_MINOR 1
#define LPCOLL_VERSION_PATCH 0

/** The most ranks in a communicator. */
#define LPCOLL_MAX_RANKS 4096

/** The version of the library that is loaded, as "major.minor.patch". */
const char *lpcoll_version(void);

/** @} */
/** @defgroup errors Errors
 * @{ */

/** The errors after LPCOLL_ERROR_ARGUMENT end the communicator: every later call on it fails in the
 * same way. */
typedef enum lpcoll_result {
    LPCOLL_SUCCESS = 0,
    LPCOLL_PENDING = 1,        /**< not an error: the request has not finished yet */
    LPCOLL_ERROR_ARGUMENT = 2, /**< nothing was sent, and the communicator stays usable */
    LPCOLL_ERROR_MISMATCH = 3, /**< ranks disagree on a call */
    LPCOLL_ERROR_PEER = 4,     /**< a rank died, left, or cannot be reached */
    LPCOLL_ERROR_TIMEOUT = 5,  /**< no progress within the timeout */
    LPCOLL_ERROR_ABORTED = 6,  /**< this rank aborted, or was interrupted */
    LPCOLL_ERROR_SYSTEM = 7    /**< the operating system or a device refused something */
} lpcoll_result;

/** What went wrong in this thread's latest failed call. */
const char *lpcoll_last_error(void);

/** The rank at fault in that call, or -1 for none. */
int lpcoll_last_error_rank(void);

/** @} */
/** @defgroup data Data
 * @{ */

/** The type of an array's elements. The 8-bit floats can be moved, but not reduced or rounded. */
typedef enum lpcoll_dtype {
    LPCOLL_FLOAT32 = 0,
    LPCOLL_FLOAT64 = 1,
    LPCOLL_FLOAT16 = 2,
    LPCOLL_BFLOAT16 = 3,
    LPCOLL_COMPLEX64 = 4,
    LPCOLL_COMPLEX128 = 5,
    LPCOLL_INT8 = 6,
    LPCOLL_INT16 = 7,
    LPCOLL_INT32 = 8,
    LPCOLL_INT64 = 9,
    LPCOLL_UINT8 = 10,
    LPCOLL_UINT16 = 11,
    LPCOLL_UINT32 = 12,
    LPCOLL_UINT64 = 13,
    LPCOLL_BOOL = 14,
    LPCOLL_FLOAT8_E3M4 = 15,
    LPCOLL_FLOAT8_E4M3 = 16,
    LPCOLL_FLOAT8_E4M3B11FNUZ = 17,
    LPCOLL_FLOAT8_E4M3FN = 18,
    LPCOLL_FLOAT8_E4M3FNUZ = 19,
    LPCOLL_FLOAT8_E5M2 = 20,
    LPCOLL_FLOAT8_E5M2FNUZ = 21,
    LPCOLL_FLOAT8_E5M3FNU = 22,
    LPCOLL_FLOAT8_E8M0FNU = 23
} lpcoll_dtype;

/** A reduction. Only sums and averages of floats take a lossy codec. */
typedef enum lpcoll_op {
    LPCOLL_SUM = 0,
    LPCOLL_AVG = 1,
    LPCOLL_MIN = 2,
    LPCOLL_MAX = 3,
    LPCOLL_PROD = 4
} lpcoll_op;

/** An array in a collective: contiguous, and aligned to its type. This struct never grows. */
typedef struct lpcoll_array {
    const void *input;
    void *output; /**< equal to input, or not overlapping it */
    uint64_t count;
    lpcoll_dtype dtype;
    const char *codec; /**< NULL for the communicator's */
    /** Error feedback, or NULL: one float per value (two per complex value), zero at first. It is
     * added to the input and replaced by this rank's rounding errors. A failed call clears it. */
    float *residual;
} lpcoll_array;

/** @} */
/** @defgroup communicators Communicators
 * @{ */

/** A group of ranks that make the same collectives in the same order. */
typedef struct lpcoll_comm lpcoll_comm;

/** A call that was started without blocking. */
typedef struct lpcoll_request lpcoll_request;

/** Gathers `bytes` bytes from every rank into `all`, in rank order. Returns 0 on success. */
typedef int (*lpcoll_allgather_fn)(void *context, const void *mine, void *all, size_t bytes);

/** How much is logged. Each level includes those before it. */
typedef enum lpcoll_log_level {
    LPCOLL_LOG_WARNING = 0, /**< a long wait, or an option that cannot take effect */
    LPCOLL_LOG_INFO = 1,    /**< addresses, transports, and each distinct call */
    LPCOLL_LOG_DEBUG = 2    /**< the link to every peer */
} lpcoll_log_level;

/** The options of a communicator. A zero or NULL field means its default, which is given last. */
typedef struct lpcoll_options {
    size_t size;                   /**< set by LPCOLL_OPTIONS_INIT */
    const char *transport;         /**< "shm", "verbs", "ipoib" or "tcp"; "auto" */
    const char *codec;             /**< for calls that name none; "exact" */
    const char *algorithm;         /**< for calls that have it and name none; "auto" */
    double timeout;                /**< seconds without progress; 1800 */
    const char *network_interface; /**< names or CIDR ranges, with commas; $LPCOLL_INTERFACE */
    const char *advertise;         /**< the address to announce behind NAT; $LPCOLL_ADVERTISE */
    const char *ports;             /**< "first-last" to listen on; $LPCOLL_PORTS, else any */
    /** Called about ten times a second on a caller's thread that waits; non-zero aborts. */
    int (*interrupted)(void *context);
    /** Called on any thread. By default, messages go to standard error. */
    void (*log)(void *context, lpcoll_log_level level, const char *message);
    void *context;              /**< for the two callbacks above */
    lpcoll_log_level log_level; /**< the most detailed to log, unless $LPCOLL_LOG asks for more */
    /** For codec and reduction work; $LPCOLL_THREADS, else as many as the link can use. */
    int threads;
    const char *link; /**< between hosts, such as "200mbit:100ms", for "auto"; $LPCOLL_LINK */
    /** The cards or interfaces over which a pair of ranks stripes its frames; $LPCOLL_RAILS, else
     * the rank's share of its host's fastest. */
    int64_t rails;
    /** Seconds between probes on an idle connection; $LPCOLL_KEEPALIVE, else 60, or the system's
     * setting if that is less. */
    double keepalive;
    /** A rank whose host has sent no packet for so many seconds is lost; $LPCOLL_PEER_TIMEOUT, else
     * never. */
    double peer_timeout;
    /** A secret that all ranks share. With it, every TCP connection is TLS 1.3, and verbs is not
     * used; $LPCOLL_KEY, else none. */
    const char *key;
} lpcoll_options;

/* clang-format off */
/** Initializes an lpcoll_options to the defaults. */
#define LPCOLL_OPTIONS_INIT {.size = sizeof(lpcoll_options)}
/* clang-format on */

/** Collective. Calls `allgather` once, for the rendezvous, then connects the ranks. The timeout
 * does not cover that function. `options` may be NULL, and so may `allgather` if `size` is 1. */
lpcoll_result lpcoll_comm_create(int rank, int size, lpcoll_allgather_fn allgather,
                                 void *allgather_context, const lpcoll_options *options,
                                 lpcoll_comm **comm);

/** Collective, and needs no launcher: rank 0 listens at `address` until the others have connected
 * there. All give the same "name:port", "IPv4:port" or "[IPv6]:port", and may start in any order
 * within the timeout. The port is free again when this returns. `options` may be NULL. */
lpcoll_result lpcoll_comm_create_from_address(const char *address, int rank, int size,
                                              const lpcoll_options *options, lpcoll_comm **comm);

/** Fails every pending and later call, here and on the other ranks. Safe from any thread. Once it
 * returns, lpcoll no longer touches the memory of those calls. */
void lpcoll_comm_abort(lpcoll_comm *comm);

/** Aborts what is still pending and frees the communicator; it does not wait for other ranks. No
 * other thread may be inside a call on it. Its requests stay valid until they are freed. */
void lpcoll_comm_destroy(lpcoll_comm *comm);

/** Collective. Ranks of one `color` form a communicator with the options of `comm`, ordered by
 * `key` and then by rank. A negative color joins none, and gives NULL. */
lpcoll_result lpcoll_comm_split(lpcoll_comm *comm, int64_t color, int64_t key, lpcoll_comm **part);

/** Collective among the survivors of a failure, who get a communicator with the options of `comm`
 * and their old order. They must be a majority, or half with rank 0. A rank that is alive has
 * `timeout` seconds to make this call (0 for the communicator's timeout).
 *
 * Unless an argument is refused, `comm` is then good only for lpcoll_comm_destroy. */
lpcoll_result lpcoll_comm_shrink(lpcoll_comm *comm, double timeout, lpcoll_comm **smaller);

/** The number of ranks that were left out, if a shrink made `comm`; otherwise 0. Unless `ranks` is
 * NULL, it gets their old ranks in rising order, which last as long as `comm`. */
int lpcoll_comm_lost_ranks(const lpcoll_comm *comm, const int **ranks);

/** How many collectives every survivor had finished on the old communicator, if a shrink made
 * `comm`; otherwise 0. */
uint64_t lpcoll_comm_completed(const lpcoll_comm *comm);

/** Collective. Admits the processes that wait in lpcoll_comm_join at any member's address. Members
 * keep their ranks, and the newcomers follow. A newcomer that fails is left out, and so is one that
 * keeps the set-up waiting for `timeout` seconds (0 for 10, or the communicator's timeout if that
 * is less). An error is that of any collective, and lpcoll_comm_shrink may follow it.
 *
 * If nobody is admitted, `*larger` is NULL on all members, and they go on with `comm`. Otherwise
 * `*larger` has the options of `comm`, which is then good only for lpcoll_comm_destroy. */
lpcoll_result lpcoll_comm_grow(lpcoll_comm *comm, double timeout, lpcoll_comm **larger);

/** Waits until a job admits this process with lpcoll_comm_grow, for at most the options' timeout.
 * `addresses` is that of a member, or those of several with commas between them. The options' key,
 * transport and link must be the job's. `options` may be NULL. */
lpcoll_result lpcoll_comm_join(const char *addresses, const lpcoll_options *options,
                               lpcoll_comm **comm);

/** Gives the "host:port" at which newcomers can wait for this rank, and has it take them from now
 * on. It stays the same over grow and shrink. The string lasts as long as `comm`. */
lpcoll_result lpcoll_comm_address(lpcoll_comm *comm, const char **address);

/** How many ranks the latest grow has admitted, if that made `comm` or was called on it; otherwise
 * 0. They are the last ranks. */
int lpcoll_comm_new_ranks(const lpcoll_comm *comm);

/** This process's place in the group, from 0. */
int lpcoll_comm_rank(const lpcoll_comm *comm);

/** The number of ranks. */
int lpcoll_comm_size(const lpcoll_comm *comm);

/** @} */
/** @defgroup collectives Collectives
 * Ranks must submit the same collectives in the same order. A NULL `codec` or `algorithm` means
 * the communicator's. With a NULL `request` the call blocks. Otherwise it returns at once and a
 * background thread does the work: leave the arrays alone until the request has finished.
 *
 * Where a collective deals in slices, `array->count` is the size of one rank's slice. An array that
 * holds a slice for each rank has them in rank order; the rank's own may be the call's other array.
 * An array that only the root uses may be NULL elsewhere. Only reductions take a residual, which is
 * as long as the input.
 * @{ */

/** Gives every rank the same bits of the reduction. `output` may equal `input`. */
lpcoll_result lpcoll_allreduce(lpcoll_comm *comm, const void *input, void *output, uint64_t count,
                               lpcoll_dtype dtype, lpcoll_op op, const char *codec,
                               const char *algorithm, lpcoll_request **request);

/** Several arrays in one collective. No block spans two of them. */
lpcoll_result lpcoll_allreduce_arrays(lpcoll_comm *comm, const lpcoll_array *arrays,
                                      size_t array_count, lpcoll_op op, const char *algorithm,
                                      lpcoll_request **request);

/** Finishes once every rank has called it. */
lpcoll_result lpcoll_barrier(lpcoll_comm *comm, lpcoll_request **request);

/** The result goes to the root only. */
lpcoll_result lpcoll_reduce(lpcoll_comm *comm, const lpcoll_array *array, lpcoll_op op, int root,
                            lpcoll_request **request);

/** From the root's input to every rank's output, the root's too. */
lpcoll_result lpcoll_broadcast(lpcoll_comm *comm, const lpcoll_array *array, int root,
                               lpcoll_request **request);

/** lpcoll_broadcast of only the difference from `base`: earlier values of the array, which all
 * ranks hold. It may equal the output, which is then updated in place. The array's codec must be
 * NULL or "lossless". If any rank's base differs from the root's, the values travel whole, so the
 * result is right in any case. `base` is NULL on all ranks, for a plain broadcast, or on none. */
lpcoll_result lpcoll_broadcast_ex(lpcoll_comm *comm, const lpcoll_array *array, const void *base,
                                  int root, lpcoll_request **request);

/** The input has a slice for each rank, which gets the reduction of those slices. */
lpcoll_result lpcoll_reduce_scatter(lpcoll_comm *comm, const lpcoll_array *array, lpcoll_op op,
                                    lpcoll_request **request);

/** The output gets a slice from each rank. */
lpcoll_result lpcoll_allgather(lpcoll_comm *comm, const lpcoll_array *array,
                               lpcoll_request **request);

/** lpcoll_reduce_scatter by an algorithm: "direct", "hierarchical" or "auto". NULL means the
 * communicator's if that is one of those, and else "auto". */
lpcoll_result lpcoll_reduce_scatter_ex(lpcoll_comm *comm, const lpcoll_array *array, lpcoll_op op,
                                       const char *algorithm, lpcoll_request **request);

/** lpcoll_allgather by an algorithm, as in lpcoll_reduce_scatter_ex. */
lpcoll_result lpcoll_allgather_ex(lpcoll_comm *comm, const lpcoll_array *array,
                                  const char *algorithm, lpcoll_request **request);

/** Slice j of rank i's input becomes slice i of rank j's output. If `send_counts` or `recv_counts`
 * is not NULL, it gives the size of each slice of the input or output. */
lpcoll_result lpcoll_alltoall(lpcoll_comm *comm, const lpcoll_array *array,
                              const uint64_t *send_counts, const uint64_t *recv_counts,
                              lpcoll_request **request);

/** A slice from each rank to the root's output. Exact unless the array names a codec. */
lpcoll_result lpcoll_gather(lpcoll_comm *comm, const lpcoll_array *array, int root,
                            lpcoll_request **request);

/** A slice to each rank from the root's input. Exact unless the array names a codec. */
lpcoll_result lpcoll_scatter(lpcoll_comm *comm, const lpcoll_array *array, int root,
                             lpcoll_request **request);

/** @} */
/** @defgroup p2p Point to point
 * Always exact, and independent of the collectives. Messages from one rank with one tag arrive in
 * the order they were sent; the receive must have their count and dtype. A send of more than
 * 64 KiB waits for its receive, and so may one beyond the receiver's bound on early messages.
 * @{ */

/** As a `source`, it matches every sender. */
enum { LPCOLL_ANY_RANK = -1 };

/** Sends to another rank, never to this one. */
lpcoll_result lpcoll_send(lpcoll_comm *comm, const void *input, uint64_t count, lpcoll_dtype dtype,
                          int destination, int64_t tag, lpcoll_request **request);

/** `source` may be LPCOLL_ANY_RANK. If `sender` is not NULL, it gets the rank that sent. */
lpcoll_result lpcoll_recv(lpcoll_comm *comm, void *output, uint64_t count, lpcoll_dtype dtype,
                          int source, int64_t tag, int *sender, lpcoll_request **request);

/** @} */
/** @defgroup requests Requests
 * @{ */

/** LPCOLL_PENDING, or the result of the call. */
lpcoll_result lpcoll_request_test(lpcoll_request *request);

/** Waits for the call, and returns its result. */
lpcoll_result lpcoll_request_wait(lpcoll_request *request);

/** Frees the request, after waiting for the call if it has not finished. */
void lpcoll_request_free(lpcoll_request *request);

/** @} */
/** @defgroup statistics Statistics
 * @{ */

/** One finished call, as this rank saw it. The strings are static. */
typedef struct lpcoll_stats {
    size_t size;               /**< set by LPCOLL_STATS_INIT */
    const char *algorithm;     /**< the one that ran, never "auto" */
    const char *transport;     /**< those that carried frames, such as "tcp" or "shm+tcp" */
    uint64_t bytes_sent;       /**< payload and frame headers */
    double bits_per_value;     /**< payload bits, scales included, per value sent */
    double relative_error;     /**< estimate of |result - exact| / |exact|, in the 2-norm */
    uint64_t calls;            /**< finished on the communicator, up to and including this one */
    uint64_t total_bytes_sent; /**< by those calls */
    double seconds;            /**< from its start, after any calls before it, to its end */
    /** Of those, waiting for peers: for them to come, or for the network. */
    double wait_seconds;
    /** Of those, encoding, adding and decoding; 0 with no codec, or under 256 values. With threads
     * or a GPU, that may overlap the wait. */
    double codec_seconds;
} lpcoll_stats;

/* clang-format off */
/** Initializes an lpcoll_stats, for the library to fill. */
#define LPCOLL_STATS_INIT {.size = sizeof(lpcoll_stats)}
/* clang-format on */

/** The latest call that finished. */
lpcoll_result lpcoll_comm_stats(lpcoll_comm *comm, lpcoll_stats *stats);

/** LPCOLL_PENDING until the call has finished. */
lpcoll_result lpcoll_request_stats(lpcoll_request *request, lpcoll_stats *stats);

/** This rank's totals for one peer, over all collectives, sends and receives. */
typedef struct lpcoll_peer_stats {
    size_t size;           /**< set by LPCOLL_PEER_STATS_INIT */
    const char *transport; /**< static; "none" for this rank, and until the pair has connected */
    uint64_t bytes_sent;   /**< to that peer */
    double wait_seconds;   /**< for that peer, which may itself have been waiting for another */
} lpcoll_peer_stats;

/* clang-format off */
/** Initializes an lpcoll_peer_stats, for the library to fill. */
#define LPCOLL_PEER_STATS_INIT {.size = sizeof(lpcoll_peer_stats)}
/* clang-format on */

/** Safe from any thread, also during a call. */
lpcoll_result lpcoll_comm_peer_stats(lpcoll_comm *comm, int peer, lpcoll_peer_stats *stats);

/** @} */
/** @defgroup codecs Codecs without a network
 * @{ */

/** `input` after one encode and decode. `output` may equal `input`. */
lpcoll_result lpcoll_quantize(const void *input, void *output, uint64_t count, lpcoll_dtype dtype,
                              const char *codec);

/** The most bytes that lpcoll_encode writes for such an array. */
lpcoll_result lpcoll_encode_bound(uint64_t count, lpcoll_dtype dtype, const char *codec,
                                  size_t *bytes);

/** Writes a versioned payload that names its own codec, dtype and count. */
lpcoll_result lpcoll_encode(const void *input, uint64_t count, lpcoll_dtype dtype,
                            const char *codec, void *payload, size_t capacity, size_t *bytes);

/** What a payload holds. Truncated and corrupt payloads are refused, here and by lpcoll_decode. */
lpcoll_result lpcoll_payload_info(const void *payload, size_t bytes, uint64_t *count,
                                  lpcoll_dtype *dtype);

/** `count` and `dtype` describe `output`, and must be the payload's. */
lpcoll_result lpcoll_decode(const void *payload, size_t bytes, void *output, uint64_t count,
                            lpcoll_dtype dtype);

/** lpcoll_encode of the difference from `base`, which has `count` earlier elements of `dtype`, or
 * is NULL. A base needs the codec "lossless". lpcoll_encode_bound gives the capacity. */
lpcoll_result lpcoll_encode_ex(const void *input, const void *base, uint64_t count,
                               lpcoll_dtype dtype, const char *codec, void *payload,
                               size_t capacity, size_t *bytes);

/** lpcoll_decode of a payload that may be a difference. `output` may equal `base`. A wrong or
 * missing base is refused before anything is written. A lossless payload that needs no base
 * ignores it. */
lpcoll_result lpcoll_decode_ex(const void *payload, size_t bytes, const void *base, void *output,
                               uint64_t count, lpcoll_dtype dtype);

/** @} */

#ifdef __cplusplus
}
#endif

#endif
