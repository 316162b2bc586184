#include "transport/shm/region.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

void lp_shm_files_close(struct lp_shm_files *files)
{
    lp_fd_close(&files->memory);
    lp_fd_close(&files->doorbell);
}

static lpcoll_result map_memory(struct lp_shm_region *region)
{
    size_t bytes = region->bytes;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, region->files.memory, 0);
    if (memory == MAP_FAILED)
        return lp_fail_errno("cannot map %zu bytes of shared memory (see ulimit -v)", bytes);
    region->memory = memory;
    if (madvise(memory, bytes, MADV_DONTFORK) != 0)
        return lp_fail_errno("cannot keep shared memory from forked children");
    return LPCOLL_SUCCESS;
}

static lpcoll_result fail_to_allocate(size_t bytes)
{
    return lp_fail_errno("cannot allocate %zu bytes of shared memory (see the job's memory limit "
                         "and ulimit -f)",
                         bytes);
}

lpcoll_result lp_shm_region_allocate(struct lp_shm_region *region, size_t offset, size_t bytes)
{
    do
        errno = posix_fallocate(region->files.memory, (off_t)offset, (off_t)bytes);
    while (errno == EINTR);
    return errno == 0 ? LPCOLL_SUCCESS : fail_to_allocate(bytes);
}

static lpcoll_result create(struct lp_shm_region *region, size_t allocated)
{
    int fd = lp_fd_adopt(memfd_create("lpcoll", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0)
        return lp_fail_errno("cannot create shared memory");
    region->files.memory = fd;
    if (ftruncate(fd, (off_t)region->bytes) != 0)
        return fail_to_allocate(region->bytes);
    LP_TRY(lp_shm_region_allocate(region, 0, allocated));
    if (fchmod(fd, S_IRUSR | S_IWUSR) != 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return lp_fail_errno("cannot protect shared memory");
    region->files.doorbell = lp_doorbell_open();
    if (region->files.doorbell < 0)
        return lp_fail_errno("cannot create an eventfd");
    return map_memory(region);
}

static lpcoll_result attach(struct lp_shm_region *region)
{
    struct stat status;
    if (fstat(region->files.memory, &status) != 0 || status.st_size != (off_t)region->bytes)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "cannot share memory, since the peer's has another size");
    LP_TRY(map_memory(region));
    lp_fd_close(&region->files.memory);
    return LPCOLL_SUCCESS;
}

static void dispose(struct lp_shm_region *region)
{
    if (region->memory)
        munmap(region->memory, region->bytes);
    lp_shm_files_close(&region->files);
    *region = (struct lp_shm_region){0};
}

lpcoll_result lp_shm_region_create(size_t bytes, size_t allocated, struct lp_shm_region *region)
{
    *region = (struct lp_shm_region){.bytes = bytes, .files = LP_SHM_NO_FILES};
    lpcoll_result result = create(region, allocated);
    if (result != LPCOLL_SUCCESS)
        dispose(region);
    return result;
}

lpcoll_result lp_shm_region_attach(size_t bytes, struct lp_shm_files *files,
                                   struct lp_shm_region *region)
{
    *region = (struct lp_shm_region){.bytes = bytes, .files = *files};
    *files = LP_SHM_NO_FILES;
    lpcoll_result result = attach(region);
    if (result != LPCOLL_SUCCESS)
        dispose(region);
    return result;
}

void lp_shm_region_close(struct lp_shm_region *region)
{
    if (region->memory)
        dispose(region);
}
