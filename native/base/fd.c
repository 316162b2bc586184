#include "base/fd.h"

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool *adopted; /* indexed by descriptor */
static size_t capacity;
static unsigned generation;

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

void lp_fd_close(int *fd)
{
    if (*fd < 0)
        return;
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
