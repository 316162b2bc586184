/* Streams and events. Work runs within the query that finds it awaited for the second time. */
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "standin.h"

struct work {
    STAILQ_ENTRY(work) link;
    work_fn *run;    /* or NULL, to wait for... */
    CUstream leader; /* ...this stream to have run so much */
    uint64_t leader_position;
    _Alignas(16) char arguments[];
};

struct CUstream_st {
    SLIST_ENTRY(CUstream_st) link;
    STAILQ_HEAD(, work) queue;
    uint64_t queued, done;
    uint64_t asked; /* the farthest position that a query has found unfinished */
    int device;
    bool is_callers, held, capturing;
};

struct CUevent_st {
    int device;
    CUstream stream; /* NULL until it is recorded */
    uint64_t position;
};

int captures;

static SLIST_HEAD(, CUstream_st) streams;
static CUstream default_streams[DEVICES];

static void *zeroed(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        violation("the host has no memory left");
    return memory;
}

static CUstream new_stream(int device, bool is_callers)
{
    CUstream stream = zeroed(sizeof *stream);
    STAILQ_INIT(&stream->queue);
    stream->device = device;
    stream->is_callers = is_callers;
    SLIST_INSERT_HEAD(&streams, stream, link);
    return stream;
}

static CUstream default_stream(int device)
{
    if (!default_streams[device])
        default_streams[device] = new_stream(device, true);
    return default_streams[device];
}

/* NULL unless it is a stream of the current context. */
static CUstream resolve(CUstream handle)
{
    int device = current_device();
    if (!handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD)
        return default_stream(device);
    CUstream stream = NULL;
    SLIST_FOREACH(stream, &streams, link)
    {
        if (stream == handle && stream->device == device)
            break;
    }
    return stream;
}

static CUstream own_stream(CUstream handle)
{
    CUstream stream = resolve(handle);
    if (!stream || stream->is_callers)
        violation("a stream is used that is the caller's, or not of the current context");
    return stream;
}

/* False if it cannot get so far. */
static bool advance(CUstream stream, uint64_t position)
{
    while (stream->done < position) {
        struct work *work = STAILQ_FIRST(&stream->queue);
        if (stream->held || (standin_switches.wedged && !stream->is_callers) ||
            (work->leader && !advance(work->leader, work->leader_position)))
            return false;
        if (work->run)
            work->run(work->arguments, stream->device);
        STAILQ_REMOVE_HEAD(&stream->queue, link);
        free(work);
        stream->done++;
        counters.pending -= !stream->is_callers;
    }
    return true;
}

static struct work *append(CUstream stream, work_fn *run, size_t bytes)
{
    struct work *work = zeroed(sizeof *work + bytes);
    work->run = run;
    STAILQ_INSERT_TAIL(&stream->queue, work, link);
    stream->queued++;
    counters.pending += !stream->is_callers;
    return work;
}

void enqueue(CUstream handle, work_fn *run, const void *arguments, size_t bytes)
{
    CUstream stream = resolve(handle);
    if (!stream || stream->capturing)
        violation("work is queued in a capture, or on a stream of another context");
    counters.on_callers_streams += stream->is_callers;
    memcpy(append(stream, run, bytes)->arguments, arguments, bytes);
    if (standin_switches.eager)
        advance(stream, stream->queued);
}

void run_queued(CUstream handle)
{
    CUstream stream = resolve(handle);
    advance(stream, stream->queued);
}

static CUresult query(CUstream stream, uint64_t position)
{
    if (stream->done >= position)
        return CUDA_SUCCESS;
    if (stream->asked < position) {
        stream->asked = position;
        counters.waits += !stream->is_callers;
        counters.drying_waits += !stream->is_callers && position == stream->queued;
        return CUDA_ERROR_NOT_READY;
    }
    if (!advance(stream, position))
        return CUDA_ERROR_NOT_READY;
    counters.synchronizations++;
    return CUDA_SUCCESS;
}

static void follow(CUstream stream, CUstream leader, uint64_t position)
{
    struct work *work = append(stream, NULL, 0);
    work->leader = leader;
    work->leader_position = position;
    if (standin_switches.eager && !stream->is_callers)
        advance(stream, stream->queued);
}

/* As on a GPU, an error that spoils the context also ends the work that is queued. */
static CUresult drop_work(CUresult failure)
{
    CUstream stream = NULL;
    SLIST_FOREACH(stream, &streams, link)
    {
        for (struct work *work; (work = STAILQ_FIRST(&stream->queue)); free(work))
            STAILQ_REMOVE_HEAD(&stream->queue, link);
        stream->done = stream->queued;
    }
    counters.pending = 0;
    return failure;
}

/* ---- The driver ---- */

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority)
{
    DRIVER_CALL;
    if (flags != CU_STREAM_NON_BLOCKING || priority > 0)
        violation("the stream would wait for the default one, or has no valid priority");
    *stream = new_stream(current_device(), false);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle)
{
    LOCKED;
    if (failure_of(__func__))
        return drop_work(failure_of(NULL));
    CUstream stream = own_stream(handle);
    return query(stream, stream->queued);
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags)
{
    DRIVER_CALL;
    CUstream stream = resolve(handle);
    if (!stream || !event->stream || flags != CU_EVENT_WAIT_DEFAULT)
        violation("a stream of another context waits, or for an event that was never recorded");
    if (!stream->is_callers && event->stream->is_callers)
        violation("lpcoll's stream waits for the caller's");
    follow(stream, event->stream, event->position);
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    DRIVER_CALL;
    CUstream stream = resolve(handle);
    if (!stream)
        return CUDA_ERROR_INVALID_HANDLE;
    if (captures > 0 && stream == default_streams[stream->device])
        return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    *status = stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    DRIVER_CALL;
    if (flags != CU_EVENT_DISABLE_TIMING)
        violation("an event keeps time, which makes it slow");
    *event = zeroed(sizeof **event);
    (*event)->device = current_device();
    counters.events++;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    DRIVER_CALL;
    current_device();
    free(event);
    counters.events--;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle)
{
    DRIVER_CALL;
    CUstream stream = resolve(handle);
    if (!stream || stream->device != event->device)
        return CUDA_ERROR_INVALID_HANDLE;
    if (stream->capturing)
        violation("an event is recorded in a capture");
    event->stream = stream;
    event->position = stream->queued;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    DRIVER_CALL;
    if (!event->stream || event->device != current_device())
        violation("an event is awaited that was never recorded, or in another context");
    return query(event->stream, event->position);
}

/* ---- A caller's library ---- */

CUstream standin_stream(int device)
{
    LOCKED;
    return new_stream(device, true);
}

CUstream standin_default_stream(int device)
{
    LOCKED;
    return default_stream(device);
}

struct write {
    CUdeviceptr to;
    size_t bytes;
    char from[];
};

static void run_write(const void *arguments, int device)
{
    const struct write *write = arguments;
    memcpy(reach(write->to, write->bytes, device), write->from, write->bytes);
}

void standin_write(CUstream stream, CUdeviceptr to, const void *from, size_t bytes)
{
    LOCKED;
    struct write *write = (void *)append(stream, run_write, sizeof *write + bytes)->arguments;
    *write = (struct write){to, bytes};
    memcpy(write->from, from, bytes);
}

void standin_follow(CUstream stream, CUstream leader)
{
    LOCKED;
    follow(stream, leader, leader->queued);
}

void standin_hold(CUstream stream, bool held)
{
    LOCKED;
    stream->held = held;
    append(stream, NULL, 0);
}

void standin_capture(CUstream stream, bool capturing)
{
    LOCKED;
    captures += capturing - stream->capturing;
    stream->capturing = capturing;
}

void standin_synchronize(CUstream stream)
{
    LOCKED;
    counters.synchronizations += stream->done < stream->queued;
    if (!advance(stream, stream->queued))
        violation("a test waits for a stream that it holds");
}
