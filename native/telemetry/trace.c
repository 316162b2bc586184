#include "telemetry/trace.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/util.h"
#include "telemetry/trace_file.h"

enum { FORMAT = 1, DEFAULT_MIB = 128, MOST_MIB = 1 << 20 };

/* ---- Lines of JSON. No number is printed as a float, whose point depends on the locale. ---- */

struct line {
    size_t length;
    char text[LP_TRACE_LINE_BYTES];
};

LP_PRINTF(2, 3) static void print(struct line *line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t room = sizeof line->text - line->length;
    int length = vsnprintf(line->text + line->length, room, format, arguments);
    va_end(arguments);
    line->length += LP_MIN((size_t)LP_MAX(length, 0), room - 1);
}

/* Anything but printable ASCII, and newlines, becomes a question mark. */
static void print_string(struct line *line, const char *key, const char *text)
{
    print(line, "\"%s\":\"", key);
    for (; *text; text++) {
        if (*text == '"' || *text == '\\' || *text == '\n')
            print(line, "\\%c", *text == '\n' ? 'n' : *text);
        else
            print(line, "%c", *text >= ' ' && *text <= '~' ? *text : '?');
    }
    print(line, "\"");
}

static int64_t nanoseconds(double seconds)
{
    return llround(1e9 * seconds);
}

/* Leaves the event's arguments open. */
static void begin_event(struct line *line, const struct lp_trace *trace, const char *name,
                        const char *kind, double time)
{
    int64_t at = nanoseconds(time);
    print(line, ",\n{\"name\":\"%s\",%s,\"pid\":%d,\"tid\":0,\"ts\":%" PRId64 ".%03d,\"args\":{",
          name, kind, trace->peers->rank, at / 1000, (int)(at % 1000));
}

#define LINE(name)                                                                                 \
    struct line name;                                                                              \
    (name).length = 0

static void add(struct lp_trace *trace, struct line *line)
{
    print(line, "}}");
    lp_trace_file_add(trace->file, line->text, line->length);
}

static void warn_unless(const struct lp_trace *trace, lpcoll_result written)
{
    if (written != LPCOLL_SUCCESS)
        lp_log(trace->options, LPCOLL_LOG_WARNING, "the trace of rank %d ends early: %s",
               trace->peers->rank, lpcoll_last_error());
}

/* ---- The writer's lines ---- */

static void print_clock(struct line *line, struct lp_trace *trace, struct lp_clock_offset offset)
{
    trace->written = offset;
    if (isinf(offset.uncertainty))
        return;
    begin_event(line, trace, "clock", "\"cat\":\"clock\",\"ph\":\"i\"", lp_now());
    print(line, "\"offset_ns\":%" PRId64 ",\"uncertainty_ns\":%" PRId64 "}}",
          nanoseconds(offset.seconds), nanoseconds(offset.uncertainty));
}

/* In containers, one job after another has the same host names and process ids. */
static int64_t process_key(void)
{
    static _Atomic int64_t key;
    atomic_compare_exchange_strong(&key, &(int64_t){0}, nanoseconds(lp_now()));
    return key;
}

static size_t write_heading(void *context, char *text)
{
    struct lp_trace *trace = context;
    const struct lp_peers *peers = trace->peers;
    struct timespec date;
    clock_gettime(CLOCK_REALTIME, &date);
    int64_t to_date = 1000000000 * (int64_t)date.tv_sec + date.tv_nsec - nanoseconds(lp_now());
    LINE(line);
    print(&line,
          "[\n{\"name\":\"lpcoll\",\"ph\":\"M\",\"pid\":%d,\"tid\":0,\"args\":{\"format\":%d,"
          "\"communicator\":\"%08" PRIx32 "\",\"rank\":%d,\"size\":%d,\"process\":%d,"
          "\"process_key\":%" PRId64 ",\"unix_offset_ns\":%" PRId64 ",",
          peers->rank, FORMAT, peers->info[0].id, peers->rank, peers->size, (int)getpid(),
          process_key(), to_date);
    print_string(&line, "host", peers->info[peers->rank].host_name);
    print(&line, "}}");
    print_clock(&line, trace, lp_monitor_clock_offset(trace->monitor));
    memcpy(text, line.text, line.length);
    return line.length;
}

static size_t write_news(void *context, uint64_t dropped_lines, char *text)
{
    struct lp_trace *trace = context;
    LINE(line);
    struct lp_clock_offset offset = lp_monitor_clock_offset(trace->monitor);
    if (offset.seconds != trace->written.seconds)
        print_clock(&line, trace, offset);
    if (dropped_lines > 0) {
        begin_event(&line, trace, "dropped", "\"cat\":\"dropped\",\"ph\":\"i\"", lp_now());
        print(&line, "\"events\":%" PRIu64 "}}", dropped_lines);
    }
    memcpy(text, line.text, line.length);
    return line.length;
}

/* ---- Collectives ---- */

static void add_phase(void *context, const struct lp_phase *phase)
{
    static const char *const names[] = {[LP_PHASE_TRANSFER] = "transfer",
                                        [LP_PHASE_WAIT] = "wait",
                                        [LP_PHASE_CODEC] = "codec",
                                        [LP_PHASE_STREAM] = "stream"};
    int64_t length = nanoseconds(phase->until) - nanoseconds(phase->since);
    char kind[80];
    snprintf(kind, sizeof kind, "\"cat\":\"phase\",\"ph\":\"X\",\"dur\":%" PRId64 ".%03d",
             length / 1000, (int)(length % 1000));
    LINE(line);
    begin_event(&line, context, names[phase->kind], kind, phase->since);
    print(&line, "\"wait_ns\":%" PRId64 ",\"codec_ns\":%" PRId64, nanoseconds(phase->wait_seconds),
          nanoseconds(phase->codec_seconds));
    if (phase->kind == LP_PHASE_WAIT)
        print(&line, ",\"peer\":%d", phase->peer);
    add(context, &line);
}

/* A signature's strings are lpcoll's own, and need no escapes. */
void lp_trace_begin_call(struct lp_trace *trace, const struct lp_signature *signature, double now,
                         double elsewhere, double outside)
{
    LINE(line);
    begin_event(&line, trace, signature->collective, "\"cat\":\"call\",\"ph\":\"B\"", now);
    print(&line, "\"call\":%" PRIu64 ",\"elsewhere_ns\":%" PRId64, signature->call,
          nanoseconds(elsewhere));
    if (outside > 0)
        print(&line, ",\"outside_ns\":%" PRId64, nanoseconds(outside));
    if (signature->arrays > 0)
        print(&line,
              ",\"arrays\":%" PRIu64 ",\"count\":%" PRIu64
              ",\"dtype\":\"%s\",\"op\":\"%s\",\"codec\":\"%s\"",
              signature->arrays, signature->count, signature->dtype, signature->op,
              signature->codec);
    if (signature->root >= 0)
        print(&line, ",\"root\":%" PRId64, signature->root);
    add(trace, &line);
    lp_phases_begin(&trace->phases, now);
}

void lp_trace_link(struct lp_trace *trace, const struct lp_link_sample *sample,
                   const char *transport, uint64_t bytes_sent, double seconds)
{
    LINE(line);
    begin_event(&line, trace, "link", "\"cat\":\"link\",\"ph\":\"i\"", lp_now());
    print(&line,
          "\"peer\":%d,\"transport\":\"%s\",\"bytes_sent\":%" PRIu64 ",\"sampled_ns\":%" PRId64
          ",\"delivered\":%lld,\"busy_ns\":%" PRId64 ",\"least_share_ns\":%" PRId64
          ",\"most_share_ns\":%" PRId64,
          (int)sample->peer, transport, bytes_sent, nanoseconds(seconds), llroundf(sample->bytes),
          nanoseconds(sample->busy), nanoseconds(sample->least_share),
          nanoseconds(sample->most_share));
    add(trace, &line);
}

static void begin_call_end(struct line *line, struct lp_trace *trace, uint64_t call, double now)
{
    lp_phases_end(&trace->phases, now);
    begin_event(line, trace, "end", "\"cat\":\"call\",\"ph\":\"E\"", now);
    print(line, "\"call\":%" PRIu64 ",", call);
}

void lp_trace_end_call(struct lp_trace *trace, const lpcoll_stats *stats, double now)
{
    LINE(line);
    begin_call_end(&line, trace, stats->calls, now);
    print(&line,
          "\"algorithm\":\"%s\",\"transport\":\"%s\",\"bytes_sent\":%" PRIu64
          ",\"wait_ns\":%" PRId64 ",\"codec_ns\":%" PRId64,
          stats->algorithm, stats->transport, stats->bytes_sent, nanoseconds(stats->wait_seconds),
          nanoseconds(stats->codec_seconds));
    add(trace, &line);
    warn_unless(trace, lp_trace_file_check(trace->file));
}

void lp_trace_fail_call(struct lp_trace *trace, uint64_t call)
{
    LINE(line);
    begin_call_end(&line, trace, call, lp_now());
    print_string(&line, "error", lpcoll_last_error());
    add(trace, &line);
    lp_trace_file_flush(trace->file);
}

/* ---- Sends and receives ---- */

static void begin_message_event(struct line *line, const struct lp_trace *trace,
                                const struct lp_traced_message *message, char phase, double now)
{
    char kind[80];
    snprintf(kind, sizeof kind, "\"cat\":\"message\",\"ph\":\"%c\",\"id\":%" PRIu64, phase,
             message->id);
    begin_event(line, trace, message->sends ? "send" : "recv", kind, now);
    print(line, "\"peer\":%d,", message->peer);
}

void lp_trace_begin_message(struct lp_trace *trace, struct lp_traced_message *message, double now)
{
    message->id = ++trace->messages;
    LINE(line);
    begin_message_event(&line, trace, message, 'b', now);
    print(&line, "\"tag\":%" PRId64 ",\"bytes\":%" PRIu64, message->tag, message->bytes);
    add(trace, &line);
}

void lp_trace_end_message(struct lp_trace *trace, const struct lp_traced_message *message,
                          const lpcoll_stats *stats, double now)
{
    LINE(line);
    begin_message_event(&line, trace, message, 'e', now);
    if (stats)
        print(&line, "\"wait_ns\":%" PRId64, nanoseconds(stats->wait_seconds));
    else
        print_string(&line, "error", lpcoll_last_error());
    add(trace, &line);
}

/* ---- Opening and closing ---- */

/* As a shell would take it, since a launcher's flag or a job's file may have had none. A later
 * change of directory is not to move the trace. */
static char *absolute_folder(const char *given)
{
    given = lp_text_skip_space(given);
    int length = (int)strlen(given);
    while (length > 0 && !*lp_text_skip_space(given + length - 1))
        length--;
    const char *home = getenv("HOME");
    bool is_in_home = home && given[0] == '~' && (length == 1 || given[1] == '/');
    char *current = given[0] == '/' || is_in_home ? NULL : getcwd(NULL, 0);
    const char *start = is_in_home ? home : current;
    char *folder = NULL;
    if (asprintf(&folder, "%s%s%.*s", start ? start : "", current ? "/" : "", length - is_in_home,
                 given + is_in_home) < 0)
        folder = NULL;
    free(current);
    return folder;
}

static bool means_none(const char *folder)
{
    static const char *const words[] = {"0", "off", "false", "no", "none"};
    for (size_t i = 0; i < LP_LENGTH(words); i++) {
        if (lp_text_is(folder, words[i]))
            return true;
    }
    return false;
}

lpcoll_result lp_trace_read_settings(struct lp_trace_settings *settings)
{
    const char *folder = lp_option_or_environment(NULL, "LPCOLL_TRACE");
    if (!folder || means_none(folder))
        return LPCOLL_SUCCESS;
    const char *limit = lp_option_or_environment(NULL, "LPCOLL_TRACE_MIB");
    long mebibytes = limit ? lp_parse_number(limit, MOST_MIB) : DEFAULT_MIB;
    if (mebibytes < 1)
        return lp_fail_argument("LPCOLL_TRACE_MIB is '%.40s'; it must be a number from 1 to %d",
                                limit, MOST_MIB);
    *settings = (struct lp_trace_settings){absolute_folder(folder), (uint64_t)mebibytes << 20};
    return settings->folder ? LPCOLL_SUCCESS : lp_fail_errno("cannot keep LPCOLL_TRACE");
}

struct lp_trace *lp_trace_open(const struct lp_trace_settings *settings,
                               const lpcoll_options *options, const struct lp_peers *peers,
                               struct lp_monitor *monitor)
{
    struct lp_trace *trace = lp_allocate(1, sizeof *trace);
    if (trace) {
        *trace = (struct lp_trace){.options = options,
                                   .peers = peers,
                                   .monitor = monitor,
                                   .phases = {add_phase, .context = trace}};
        char name[48];
        snprintf(name, sizeof name, "lpcoll-%08" PRIx32 "-rank%d", peers->info[0].id, peers->rank);
        struct lp_trace_file_config config = {settings->folder, name,       settings->most_bytes,
                                              write_heading,    write_news, trace};
        if (lp_trace_file_open(&config, &trace->file) == LPCOLL_SUCCESS)
            return trace;
    }
    lp_log(options, LPCOLL_LOG_WARNING,
           "rank %d goes on without the trace that LPCOLL_TRACE asks for: %s", peers->rank,
           lpcoll_last_error());
    free(trace);
    return NULL;
}

void lp_trace_close(struct lp_trace *trace)
{
    warn_unless(trace, lp_trace_file_close(trace->file));
    free(trace);
}
