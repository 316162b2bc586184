/* A libcuda.so.1 for machines without a GPU, in which host memory stands in for two devices.
 *
 * It is stricter than a GPU, so that a mistake shows every time:
 * - A device's addresses fault on the host, and each copy and kernel is checked against the bounds
 *   and the lifetime of its memory. New memory is full of NaNs.
 * - Work on a stream runs only when something waits for it, and only as far as it must.
 * - A context must be current, and host memory must be pinned.
 * What would be undefined on a GPU ends the process with a message. */
#ifndef LP_TESTS_CUDA_STANDIN_H
#define LP_TESTS_CUDA_STANDIN_H

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

/* ---- For the tests; see gpus.py ---- */

struct standin_counters {
    uint64_t bytes_to_host, bytes_to_device; /* by copies and kernels */
    uint64_t pinned_bytes, device_bytes;     /* allocated now */
    uint64_t copies, launches, jobs;
    uint64_t small_launches;     /* of fewer than 256 jobs */
    uint64_t synchronizations;   /* the host has waited until work ran, on any stream */
    uint64_t on_callers_streams; /* copies and kernels that were queued there */
    uint64_t waits;              /* for work that had not run */
    uint64_t drying_waits;       /* those that left the stream with nothing to do */
    uint64_t pending;       /* copies and kernels on the driver's own streams that have not run */
    uint64_t events;        /* that exist now */
    uint64_t context_depth; /* of the thread that asks */
};

struct standin_switches {
    int eager;         /* work runs as soon as it is queued, which shows the opposite mistakes */
    int wrong_bytes;   /* kernels spoil a bit of each payload that they make */
    int wrong_sizes;   /* kernels add this to the size of each */
    int wedged;        /* the driver's own streams stand still */
    int no_pools;      /* as on some virtual GPUs */
    int counts_only;   /* jobs are checked and counted, and report a full record, but do not run */
    int eager_uploads; /* only copies to the device run at once, so they overtake kernels */
    int eager_kernels; /* only kernels do, so they overtake copies to the host */
};

extern struct standin_switches standin_switches;
void standin_count(struct standin_counters *counters);

/* After so many more calls, this function fails with `status`. A NULL name stands for all. */
void standin_fail(const char *function, int calls, CUresult status);

/* What a caller's library would do. Only a synchronization is counted. */
CUdeviceptr standin_adopt(void *memory, size_t bytes, int device);
void standin_disown(CUdeviceptr address);
CUstream standin_stream(int device);
CUstream standin_default_stream(int device);
void standin_write(CUstream stream, CUdeviceptr to, const void *from, size_t bytes);
void standin_follow(CUstream stream, CUstream leader);
void standin_hold(CUstream stream, bool held); /* its work so far, and all later, cannot run */
void standin_capture(CUstream stream, bool capturing);
void standin_synchronize(CUstream stream);

/* ---- Between the files ---- */

enum { DEVICES = 2, PINNED = -1 };

extern struct standin_counters counters;
extern int captures; /* that are under way */

_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Begins each of the driver's functions: holds the one lock until the function returns, and
 * returns the failure that a test has asked for. */
#define DRIVER_CALL                                                                                \
    LOCKED;                                                                                        \
    if (failure_of(__func__))                                                                      \
    return failure_of(NULL)
#define LOCKED __attribute__((cleanup(unlock), unused)) int locked = lock()
int lock(void);
void unlock(const int *unused);
CUresult failure_of(const char *function); /* NULL repeats the latest answer */

int current_device(void);

/* The host's view of memory that `device` may use: its own, or pinned. */
void *reach(CUdeviceptr address, size_t bytes, int device);
bool is_on_host(CUdeviceptr address);

/* `run` gets a copy of `arguments`, when its turn comes. */
typedef void work_fn(const void *arguments, int device);
void enqueue(CUstream stream, work_fn *run, const void *arguments, size_t bytes);
void run_queued(CUstream stream);

#endif
