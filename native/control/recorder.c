#include "control/recorder.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/util.h"

enum { MOST_RUNS_SHOWN = 6, LINE_BYTES = 336 };

static const double note_seconds = 0.5;

void lp_recorder_init(struct lp_recorder *recorder)
{
    lp_recorder_enter(recorder, &(struct lp_signature){.collective = "set-up"}, lp_now());
}

void lp_recorder_note_message(struct lp_recorder *recorder, const char *description)
{
    snprintf(recorder->awaits, sizeof recorder->awaits, "%s", description);
    recorder->awaits_noted_at = lp_now();
}

const struct lp_signature *lp_recorder_find(const struct lp_recorder *recorder, uint64_t call)
{
    const struct lp_signature *signature = &recorder->records[call % LP_CALLS_REMEMBERED].signature;
    return signature->call == call ? signature : NULL;
}

struct lp_position lp_recorder_position(const struct lp_recorder *recorder)
{
    double finished_at = atomic_load_explicit(&recorder->finished_at, memory_order_relaxed);
    double entered_at = recorder->records[recorder->call % LP_CALLS_REMEMBERED].entered_at;
    double now = lp_now();
    struct lp_position position = {recorder->call, (float)(now - LP_MAX(finished_at, entered_at)),
                                   .has_finished = finished_at > 0};
    if (now - recorder->awaits_noted_at < note_seconds)
        memcpy(position.awaits, recorder->awaits, sizeof position.awaits);
    return position;
}

/* ---- Explaining ---- */

/* Lines that are added from the last to the first, for as long as they fit. */
struct lines {
    char text[LP_MESSAGE_BYTES];
    size_t room;
    int count;
};

static const char heading[] = "\nThe latest calls:";

static struct lines lines_after(const char *text, size_t bytes)
{
    size_t taken = strlen(text) + sizeof heading;
    bytes = LP_MIN(bytes, LP_MESSAGE_BYTES);
    return (struct lines){.room = bytes > taken ? bytes - taken : 0};
}

static void prepend(struct lines *lines, const char *line)
{
    size_t length = strlen(line);
    if (length > lines->room) {
        lines->room = 0; /* so that no gap follows */
        return;
    }
    memmove(lines->text + length, lines->text, strlen(lines->text) + 1);
    memcpy(lines->text, line, length); // NOLINT(bugprone-not-null-terminated-result)
    lines->room -= length;
    lines->count++;
}

static void append_lines(const struct lines *lines, char *text, size_t bytes)
{
    size_t length = strlen(text);
    if (lines->count > 0)
        snprintf(text + length, bytes - length, "%s%s", heading, lines->text);
}

/* Calls `first` to signature->call, of one rank or, for LP_NO_RANK, of both. */
static void prepend_run(struct lines *lines, uint64_t first, const struct lp_signature *signature,
                        int rank)
{
    char calls[56], who[24] = "both ranks", what[208], root[32] = "", line[LINE_BYTES];
    if (first == signature->call)
        snprintf(calls, sizeof calls, "call %" PRIu64, first);
    else
        snprintf(calls, sizeof calls, "calls %" PRIu64 " to %" PRIu64, first, signature->call);
    if (rank != LP_NO_RANK)
        snprintf(who, sizeof who, "rank %d", rank);
    lp_signature_describe(signature, what, sizeof what);
    if (signature->root >= 0)
        snprintf(root, sizeof root, ", root %" PRId64, signature->root);
    snprintf(line, sizeof line, "\n  %s, %s: %s%s", calls, who, what, root);
    prepend(lines, line);
}

/* The calls that follow `before`, up to `last`, with equal neighbours in one line. */
static void prepend_calls(struct lines *lines, const struct lp_recorder *recorder, uint64_t before,
                          uint64_t last, int rank, int most_runs)
{
    for (int runs = 0; last > before && runs < most_runs; runs++) {
        const struct lp_signature *signature = lp_recorder_find(recorder, last);
        if (!signature)
            return;
        for (last--; last > before; last--) {
            const struct lp_signature *earlier = lp_recorder_find(recorder, last);
            if (!earlier || earlier->hash != signature->hash)
                break;
        }
        prepend_run(lines, last + 1, signature, rank);
    }
}

void lp_recorder_explain_mismatch(const struct lp_recorder *recorder, int rank, int other,
                                  const struct lp_signature *theirs, char *text, size_t bytes)
{
    struct lines lines = lines_after(text, bytes);
    uint64_t agreed = theirs->call - 1;
    prepend_calls(&lines, recorder, agreed, theirs->call, rank, 1);
    prepend_run(&lines, theirs->call, theirs, other);
    prepend_calls(&lines, recorder, 0, agreed, LP_NO_RANK, MOST_RUNS_SHOWN);
    append_lines(&lines, text, bytes);
}

static void prepend_position(struct lines *lines, int rank, const struct lp_position *position)
{
    char call[32] = "set-up", line[LINE_BYTES];
    if (position->call > 0)
        snprintf(call, sizeof call, "call %" PRIu64, position->call);
    snprintf(line, sizeof line, "\n  rank %d %s %s %.1f s ago, and has %s%s%s", rank,
             position->has_finished ? "finished" : "entered", call, position->seconds,
             position->has_finished ? "entered no call since" : "not finished it",
             *position->awaits ? "; it waits in " : "", position->awaits);
    prepend(lines, line);
}

void lp_recorder_explain_stall(const struct lp_recorder *recorder, int rank, int other,
                               const struct lp_position *position, char *text, size_t bytes)
{
    struct lines lines = lines_after(text, bytes);
    uint64_t agreed = position ? LP_MIN(position->call, recorder->call) : 0;
    if (position)
        prepend_position(&lines, other, position);
    prepend_calls(&lines, recorder, agreed, recorder->call, rank, MOST_RUNS_SHOWN);
    prepend_calls(&lines, recorder, 0, agreed, LP_NO_RANK, MOST_RUNS_SHOWN + 2 - lines.count);
    append_lines(&lines, text, bytes);
}
