#include "telemetry/trace_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/thread.h"
#include "base/util.h"

enum { BUFFER_BYTES = 1024 * 1024 };

static const double write_period = 0.1, flush_seconds = 1;
static const char ending[] = "\n]\n";

struct lp_trace_file {
    struct lp_trace_file_config config;
    char path[PATH_MAX], earlier_path[PATH_MAX];
    pthread_t thread;

    /* The writer's. */
    int fd; /* -1 once writing has failed */
    uint64_t written;
    struct lp_error failure;
    atomic_bool has_untold_failure;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t wake, done;
    bool is_urgent, is_closing;
    uint64_t dropped, rounds_begun, rounds_done;
    size_t filled;
    char *filling; /* one of the two */
    char buffers[2][BUFFER_BYTES];
};

/* ---- Files ---- */

static lpcoll_result put(struct lp_trace_file *file, const char *text, size_t bytes)
{
    for (const char *end = text + bytes; text < end;) {
        ssize_t written = write(file->fd, text, (size_t)(end - text));
        if (written < 0)
            return lp_fail_errno("cannot write %s", file->path);
        text += written;
    }
    file->written += bytes;
    return LPCOLL_SUCCESS;
}

static lpcoll_result begin_file(struct lp_trace_file *file)
{
    file->fd = lp_fd_adopt(open(file->path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (file->fd < 0)
        return lp_fail_errno("cannot create %s", file->path);
    file->written = 0;
    char text[LP_TRACE_LINE_BYTES];
    return put(file, text, file->config.heading(file->config.context, text));
}

static lpcoll_result rotate(struct lp_trace_file *file)
{
    LP_TRY(put(file, ending, strlen(ending)));
    lp_fd_close(&file->fd);
    if (rename(file->path, file->earlier_path) != 0)
        return lp_fail_errno("cannot rename %s", file->path);
    return begin_file(file);
}

/* A file ends with a whole line. */
static lpcoll_result put_lines(struct lp_trace_file *file, const char *text, size_t bytes)
{
    uint64_t limit = file->config.most_bytes / 2 - strlen(ending);
    while (file->written + bytes > limit) {
        const char *newline = memrchr(text, '\n', limit - file->written);
        size_t fitting = newline ? (size_t)(newline - 1 - text) : 0;
        LP_TRY(put(file, text, fitting));
        LP_TRY(rotate(file));
        text += fitting;
        bytes -= fitting;
    }
    return put(file, text, bytes);
}

static lpcoll_result write_round(struct lp_trace_file *file, const char *lines, size_t bytes,
                                 uint64_t dropped, bool is_last)
{
    char news[LP_TRACE_LINE_BYTES];
    LP_TRY(put_lines(file, news, file->config.news(file->config.context, dropped, news)));
    LP_TRY(put_lines(file, lines, bytes));
    return is_last ? put(file, ending, strlen(ending)) : LPCOLL_SUCCESS;
}

/* ---- The thread ---- */

static void *write_lines(void *argument)
{
    struct lp_trace_file *file = argument;
    pthread_mutex_lock(&file->lock);
    for (bool is_last = false; !is_last;) {
        double until = lp_now() + write_period;
        while (!file->is_urgent && lp_cond_wait_until(&file->wake, &file->lock, until))
            continue;
        const char *lines = file->filling;
        size_t bytes = file->filled;
        uint64_t dropped = file->dropped;
        is_last = file->is_closing;
        file->filling = file->buffers[lines == file->buffers[0]];
        file->filled = file->dropped = 0;
        file->is_urgent = false;
        file->rounds_begun++;
        pthread_mutex_unlock(&file->lock);

        if (file->fd >= 0 && write_round(file, lines, bytes, dropped, is_last) != LPCOLL_SUCCESS) {
            file->failure = *lp_error_last();
            file->has_untold_failure = true;
            lp_fd_close(&file->fd);
        }

        pthread_mutex_lock(&file->lock);
        file->rounds_done++;
        pthread_cond_broadcast(&file->done);
    }
    pthread_mutex_unlock(&file->lock);
    return NULL;
}

static void hurry(struct lp_trace_file *file)
{
    if (!file->is_urgent)
        pthread_cond_signal(&file->wake);
    file->is_urgent = true;
}

void lp_trace_file_add(struct lp_trace_file *file, const char *line, size_t bytes)
{
    pthread_mutex_lock(&file->lock);
    if (file->filled + bytes <= BUFFER_BYTES) {
        memcpy(file->filling + file->filled, line, bytes);
        file->filled += bytes;
    } else {
        file->dropped++;
    }
    if (file->filled > BUFFER_BYTES / 4)
        hurry(file);
    pthread_mutex_unlock(&file->lock);
}

void lp_trace_file_flush(struct lp_trace_file *file)
{
    double until = lp_now() + flush_seconds;
    pthread_mutex_lock(&file->lock);
    uint64_t round = file->rounds_begun + 1;
    hurry(file);
    while (file->rounds_done < round && lp_cond_wait_until(&file->done, &file->lock, until))
        continue;
    pthread_mutex_unlock(&file->lock);
}

lpcoll_result lp_trace_file_check(struct lp_trace_file *file)
{
    return atomic_exchange(&file->has_untold_failure, false) ? lp_error_raise(&file->failure)
                                                             : LPCOLL_SUCCESS;
}

/* ---- Opening and closing ---- */

/* If this fails, so does making the file, which says why. */
static void make_folders(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0777);
        *slash = '/';
    }
}

static lpcoll_result start(struct lp_trace_file *file)
{
    const struct lp_trace_file_config *config = &file->config;
    snprintf(file->path, PATH_MAX, "%s/%s.json", config->folder, config->name);
    if (snprintf(file->earlier_path, PATH_MAX, "%s/%s.earlier.json", config->folder,
                 config->name) >= PATH_MAX)
        return lp_fail_argument("the folder's name is too long");
    make_folders(file->path);
    LP_TRY(begin_file(file));
    return lp_thread_start(&file->thread, "lpcoll-trace", write_lines, file);
}

static void free_file(struct lp_trace_file *file)
{
    lp_fd_close(&file->fd);
    pthread_cond_destroy(&file->wake);
    pthread_cond_destroy(&file->done);
    pthread_mutex_destroy(&file->lock);
    free(file);
}

lpcoll_result lp_trace_file_open(const struct lp_trace_file_config *config,
                                 struct lp_trace_file **file)
{
    struct lp_trace_file *made = calloc(1, sizeof *made);
    if (!made)
        return lp_fail_errno("cannot allocate a buffer");
    made->config = *config;
    made->fd = -1;
    made->filling = made->buffers[0];
    pthread_mutex_init(&made->lock, NULL);
    lp_cond_init(&made->wake);
    lp_cond_init(&made->done);
    lpcoll_result result = start(made);
    if (result == LPCOLL_SUCCESS)
        *file = made;
    else
        free_file(made);
    return result;
}

lpcoll_result lp_trace_file_close(struct lp_trace_file *file)
{
    pthread_mutex_lock(&file->lock);
    file->is_closing = true;
    hurry(file);
    pthread_mutex_unlock(&file->lock);
    pthread_join(file->thread, NULL);
    lpcoll_result result = lp_trace_file_check(file);
    free_file(file);
    return result;
}
