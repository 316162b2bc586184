/* What the kernel knows of the hardware behind a network interface. */
#ifndef LP_BOOTSTRAP_INTERFACE_H
#define LP_BOOTSTRAP_INTERFACE_H

#include <stdbool.h>
#include <stdint.h>

struct lp_interface {
    bool infiniband;
    uint32_t megabits; /* a second; 0 if unknown */
};

struct lp_interface lp_interface_describe(const char *name);

#endif
