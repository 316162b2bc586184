/* Takes lines of a trace from any thread, and writes them on its own, so that no call waits for a
 * disk. Memory and files are bounded: lines are dropped while the buffer is full, and a file that
 * is full replaces the one before it. */
#ifndef LP_TELEMETRY_TRACE_FILE_H
#define LP_TELEMETRY_TRACE_FILE_H

#include <stddef.h>

#include "lpcoll.h"

enum { LP_TRACE_LINE_BYTES = 4096 };

struct lp_trace_file;

struct lp_trace_file_config {
    const char *folder, *name; /* without ".json" */
    uint64_t most_bytes;       /* in its two files together */
    /* These run on the writer's thread, fill up to LP_TRACE_LINE_BYTES, and return the length. One
     * starts each file, and one comes before each write. */
    size_t (*heading)(void *context, char *text);
    size_t (*news)(void *context, uint64_t dropped_lines, char *text);
    void *context;
};

/* Makes the folder too. */
lpcoll_result lp_trace_file_open(const struct lp_trace_file_config *config,
                                 struct lp_trace_file **file);

/* A line is a comma, a newline and an event. */
void lp_trace_file_add(struct lp_trace_file *file, const char *line, size_t bytes);

/* Waits a moment for what has been added to be written. */
void lp_trace_file_flush(struct lp_trace_file *file);

/* These two fail, once, if writing has. Then the lines that follow are dropped. */
lpcoll_result lp_trace_file_check(struct lp_trace_file *file);

/* Writes the rest, and ends the thread. */
lpcoll_result lp_trace_file_close(struct lp_trace_file *file);

#endif
