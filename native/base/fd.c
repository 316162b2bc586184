#include "base/fd.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool *adopted; /* indexed by descriptor */
static size_t capacity;
static unsigned generation;

/* By descriptor, in pages that never move. Only a descriptor's owner uses its slot. */
enum { PAGE_SLOTS = 4096, PAGES = 4096 };
typedef _Atomic(struct lp_fd_attachment *) attachment_slot;
static _Atomic(attachment_slot *) pages[PAGES];

static attachment_slot *slot_of(int fd)
{
    if (fd < 0 || fd >= PAGES * PAGE_SLOTS)
        return NULL;
    attachment_slot *page = atomic_load_explicit(&pages[fd / PAGE_SLOTS], memory_order_acquire);
    return page ? &page[fd % PAGE_SLOTS] : NULL;
}

static struct lp_fd_attachment *replace_attachment(int fd, struct lp_fd_attachment *attachment)
{
    attachment_slot *slot = slot_of(fd);
    return slot ? atomic_exchange(slot, attachment) : NULL;
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

static void after_fork_in_child(void)
{
    for (size_t fd = 0; fd < capacity; fd++) {
        if (adopted[fd])
            close((int)fd);
        adopted[fd] = false;
        replace_attachment((int)fd, NULL); /* another thread may have been using it */
    }
    generation++;
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static bool make_room(size_t fd)
{
    if (fd < capacity)
        return true;
    size_t larger = 2 * fd + 64;
    bool *grown = realloc(adopted, larger * sizeof *grown);
    if (!grown)
        return false;
    memset(grown + capacity, 0, (larger - capacity) * sizeof *grown);
    adopted = grown;
    capacity = larger;
    return true;
}

int lp_fd_adopt(int fd)
{
    if (fd < 0)
        return fd;
    pthread_mutex_lock(&lock);
    bool has_room = make_room((size_t)fd);
    if (has_room)
        adopted[fd] = true;
    pthread_mutex_unlock(&lock);
    if (has_room)
        return fd;
    close(fd);
    errno = ENOMEM;
    return -1;
}

bool lp_fd_attach(int fd, struct lp_fd_attachment *attachment)
{
    if (attachment) {
        pthread_mutex_lock(&lock);
        if (!slot_of(fd) && fd < PAGES * PAGE_SLOTS)
            pages[fd / PAGE_SLOTS] = calloc(PAGE_SLOTS, sizeof(attachment_slot));
        pthread_mutex_unlock(&lock);
    }
    struct lp_fd_attachment *earlier = replace_attachment(fd, attachment);
    if (earlier)
        earlier->destroy(earlier);
    return lp_fd_attachment(fd) == attachment;
}

struct lp_fd_attachment *lp_fd_attachment(int fd)
{
    attachment_slot *slot = slot_of(fd);
    return slot ? atomic_load_explicit(slot, memory_order_acquire) : NULL;
}

void lp_fd_close(int *fd)
{
    if (*fd < 0)
        return;
    int cause = errno;
    lp_fd_attach(*fd, NULL);
    errno = cause;
    pthread_mutex_lock(&lock);
    if ((size_t)*fd < capacity)
        adopted[*fd] = false;
    close(*fd);
    pthread_mutex_unlock(&lock);
    *fd = -1;
}

unsigned lp_fork_generation(void)
{
    return generation;
}

int lp_doorbell_open(void)
{
    return lp_fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

void lp_doorbell_ring(int doorbell)
{
    eventfd_write(doorbell, 1);
}

void lp_doorbell_clear(int doorbell)
{
    eventfd_t rings = 0;
    eventfd_read(doorbell, &rings);
}
