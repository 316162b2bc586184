/* A GPU, as all of a process's communicators share it. Every function is safe from any thread.
 *
 * Nothing here is ever given back to the driver: freeing waits for the whole device, and so for a
 * caller's stream that may never finish. */
#ifndef LP_CUDA_DEVICE_H
#define LP_CUDA_DEVICE_H

#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>

#include "cuda/driver.h"

enum { LP_CUDA_MOST_DEVICES = 64 };

struct lp_cuda_device {
    int ordinal;
    unsigned fork_generation;
    lp_cu_context context; /* the primary one, which PyTorch and CuPy use too */
    lp_cu_stream chores;   /* for allocating, freeing and clearing */
    bool has_pools;        /* memory can be freed without waiting for the device */

    pthread_mutex_t lock; /* guards the next two */
    struct lp_stream_context *idle_streams;
    struct lp_workspace *idle_workspaces;

    pthread_mutex_t module_lock; /* likewise; held during a self-test */
    struct lp_cuda_module *module;
};

lpcoll_result lp_cuda_device_open(int ordinal, struct lp_cuda_device **device);

/* Between these, the device's context is the thread's. All use of streams and events needs it. */
lpcoll_result lp_cuda_enter(const struct lp_cuda_device *device);
void lp_cuda_leave(void);

/* For cleaning up: it records no error, and is false in the child of a fork. */
bool lp_cuda_enter_quietly(const struct lp_cuda_device *device);

/* Lines for `python -m lpcoll.info`. It creates no context. */
void lp_cuda_describe(FILE *report);

/* ---- For the Python package ---- */

lpcoll_result lp_cuda_device_count(int *count);
lpcoll_result lp_cuda_device_name(int ordinal, char *name, int capacity);

/* LPCOLL_ERROR_ARGUMENT if CUDA does not know the memory. */
lpcoll_result lp_cuda_device_of(uintptr_t address, int *ordinal);

/* For memory that only lpcoll's calls use. Neither waits for any work on the device. */
lpcoll_result lp_cuda_allocate(int ordinal, size_t bytes, void **memory);
void lp_cuda_free(int ordinal, void *memory);

#endif
