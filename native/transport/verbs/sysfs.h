/* What the kernel's files say of RDMA devices. */
#ifndef LP_TRANSPORT_VERBS_SYSFS_H
#define LP_TRANSPORT_VERBS_SYSFS_H

#include <glob.h>

#include "base/error.h"

struct lp_sysfs_text {
    char text[512];
};

/* Where libibverbs looks for sysfs. */
const char *lp_sysfs_root(void);

/* The paths that match a pattern below that root, for globfree(). */
glob_t lp_sysfs_find(const char *pattern);

/* A file's first line, without its end; empty if it cannot be read. */
struct lp_sysfs_text lp_sysfs_read(const char *path_format, ...) LP_PRINTF(1, 2);

/* The last name in the path that a symbolic link holds; empty if there is no such link. */
struct lp_sysfs_text lp_sysfs_link(const char *path_format, ...) LP_PRINTF(1, 2);

#endif
