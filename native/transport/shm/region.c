#include "transport/shm/region.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

enum { TOKEN_BYTES = sizeof(uint64_t) }; /* stored after the caller's bytes */

/* This process's id as /proc shows it, which is not getpid() in every PID namespace. */
static lpcoll_result find_own_pid(int32_t *pid)
{
    char text[16] = "";
    if (readlink("/proc/self", text, sizeof text - 1) < 0)
        return lp_fail_errno("shared memory needs /proc to be mounted");
    *pid = (int32_t)strtol(text, NULL, 10);
    return LPCOLL_SUCCESS;
}

static lpcoll_result identify(int fd, struct lp_shm_file *file)
{
    struct stat status;
    if (fstat(fd, &status) != 0)
        return lp_fail_errno("cannot examine a descriptor");
    *file = (struct lp_shm_file){.device = status.st_dev, .inode = status.st_ino, .fd = fd};
    return LPCOLL_SUCCESS;
}

static lpcoll_result fail_unshared(int32_t pid, const char *why)
{
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                   "cannot share memory with process %d (%s); ranks must run as one user and in "
                   "one PID and user namespace, such as one container",
                   pid, why);
}

/* Returns a descriptor, or -1 with the error recorded. In another PID namespace the path may lead
 * to another process's file, so this looks before it opens. */
static int open_file(int32_t pid, const struct lp_shm_file *file)
{
    char path[48];
    struct stat status;
    int fd = -1;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, file->fd);
    if (stat(path, &status) != 0)
        fail_unshared(pid, strerror(errno));
    else if (status.st_dev != file->device || status.st_ino != file->inode)
        fail_unshared(pid, "that id belongs to another process here");
    /* As each writer of a doorbell is a reader too, a dead owner never causes SIGPIPE. */
    else if ((fd = lp_fd_adopt(open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC))) < 0)
        lp_fail_errno("cannot open %s", path);
    return fd;
}

static lpcoll_result map_memory(struct lp_shm_region *region)
{
    size_t bytes = region->bytes + TOKEN_BYTES;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, region->memory_fd, 0);
    if (memory == MAP_FAILED)
        return lp_fail_errno("cannot map %zu bytes of shared memory (see ulimit -v)", bytes);
    region->memory = memory;
    if (madvise(memory, bytes, MADV_DONTFORK) != 0)
        return lp_fail_errno("cannot keep shared memory from forked children");
    return LPCOLL_SUCCESS;
}

static void *token_of(const struct lp_shm_region *region)
{
    return (char *)region->memory + region->bytes;
}

static lpcoll_result create_memory(struct lp_shm_region *region, struct lp_shm_file *file)
{
    int fd = lp_fd_adopt(memfd_create("lpcoll", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0)
        return lp_fail_errno("cannot create shared memory");
    region->memory_fd = fd;
    /* Allocated now and sealed, the memory cannot raise SIGBUS later. */
    do
        errno = posix_fallocate(fd, 0, (off_t)(region->bytes + TOKEN_BYTES));
    while (errno == EINTR);
    if (errno != 0)
        return lp_fail_errno("cannot allocate %zu bytes of shared memory (see the job's memory "
                             "limit and ulimit -f)",
                             region->bytes);
    if (fchmod(fd, S_IRUSR | S_IWUSR) != 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return lp_fail_errno("cannot protect shared memory");
    LP_TRY(identify(fd, file));
    return map_memory(region);
}

/* Reopens a pipe as one descriptor for both ends, by the route that peers will take. */
static int create_doorbell(int32_t pid)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
        lp_fail_errno("cannot create a pipe");
        return -1;
    }
    struct lp_shm_file file = {0};
    int doorbell = identify(ends[0], &file) == LPCOLL_SUCCESS ? open_file(pid, &file) : -1;
    close(ends[0]);
    close(ends[1]);
    return doorbell;
}

static lpcoll_result create(struct lp_shm_region *region, struct lp_shm_address *address)
{
    LP_TRY(find_own_pid(&address->pid));
    LP_TRY(create_memory(region, &address->memory));
    region->doorbell = create_doorbell(address->pid);
    if (region->doorbell < 0)
        return LPCOLL_ERROR_SYSTEM;
    LP_TRY(identify(region->doorbell, &address->doorbell));
    if (getrandom(&address->token, TOKEN_BYTES, 0) != TOKEN_BYTES)
        return lp_fail_errno("cannot get random bytes");
    memcpy(token_of(region), &address->token, TOKEN_BYTES);
    return LPCOLL_SUCCESS;
}

static lpcoll_result attach(struct lp_shm_region *region, const struct lp_shm_address *address)
{
    region->memory_fd = open_file(address->pid, &address->memory);
    if (region->memory_fd < 0)
        return LPCOLL_ERROR_SYSTEM;
    if (lseek(region->memory_fd, 0, SEEK_END) != (off_t)(region->bytes + TOKEN_BYTES))
        return fail_unshared(address->pid, "its region has another size");
    LP_TRY(map_memory(region));
    lp_fd_close(&region->memory_fd);
    if (memcmp(token_of(region), &address->token, TOKEN_BYTES) != 0)
        return fail_unshared(address->pid, "its region belongs to another job");
    region->doorbell = open_file(address->pid, &address->doorbell);
    return region->doorbell < 0 ? LPCOLL_ERROR_SYSTEM : LPCOLL_SUCCESS;
}

static void dispose(struct lp_shm_region *region)
{
    if (region->memory)
        munmap(region->memory, region->bytes + TOKEN_BYTES);
    lp_fd_close(&region->memory_fd);
    lp_fd_close(&region->doorbell);
    *region = (struct lp_shm_region){0};
}

lpcoll_result lp_shm_region_create(size_t bytes, struct lp_shm_region *region,
                                   struct lp_shm_address *address)
{
    *region = (struct lp_shm_region){.bytes = bytes, .memory_fd = -1, .doorbell = -1};
    lpcoll_result result = create(region, address);
    if (result != LPCOLL_SUCCESS)
        dispose(region);
    return result;
}

lpcoll_result lp_shm_region_attach(size_t bytes, const struct lp_shm_address *address,
                                   struct lp_shm_region *region)
{
    *region = (struct lp_shm_region){.bytes = bytes, .memory_fd = -1, .doorbell = -1};
    lpcoll_result result = attach(region, address);
    if (result != LPCOLL_SUCCESS)
        dispose(region);
    return result;
}

void lp_shm_region_close(struct lp_shm_region *region)
{
    if (region->memory)
        dispose(region);
}

void lp_shm_region_ring(const struct lp_shm_region *region)
{
    ssize_t written = write(region->doorbell, "", 1);
    (void)written; /* only a full pipe refuses, and that is readable already */
}

void lp_shm_region_clear(const struct lp_shm_region *region)
{
    char rings[256];
    while (read(region->doorbell, rings, sizeof rings) == sizeof rings)
        continue;
}
