#include "cuda/outbox.h"

#include <string.h>

struct lp_outbox_entry {
    STAILQ_ENTRY(lp_outbox_entry) link;
    struct lp_reduction reduction;
    uint64_t launch;       /* counted from 0 */
    lp_cu_address address; /* of its message */
    size_t message_bytes;  /* with room for the header; 0 if nobody wants the records */
    struct lp_task tasks[];
};

static size_t bytes_of(const struct lp_outbox_entry *entry)
{
    return entry->message_bytes + entry->reduction.task_count * sizeof(struct lp_job_report);
}

/* A relay passes on what it received, which never has to come back from the device. */
static bool needs_records(const struct lp_step *step)
{
    return step->role != LP_RELAY && (step->target_count > 0 || step->kept);
}

/* A message that is kept for the next tick would hold up the ring, so it is copied out. */
static bool is_sent_from_ring(const struct lp_step *step)
{
    return needs_records(step) && !step->kept;
}

void lp_outbox_start(struct lp_outbox *outbox, struct lp_workspace *workspace)
{
    *outbox = (struct lp_outbox){.workspace = workspace};
    STAILQ_INIT(&outbox->entries);
}

size_t lp_outbox_bytes(const struct lp_layout *layout, const struct lp_step *step)
{
    return (needs_records(step) ? lp_layout_capacity(layout, step) : 0) +
           layout->tiles_per_piece * sizeof(struct lp_job_report);
}

/* ---- Before the launch ---- */

static void place_tasks(struct lp_outbox_entry *entry, struct lp_job_places *places)
{
    const struct lp_work *work = &entry->reduction.work;
    size_t count = entry->reduction.task_count;
    bool has_records = needs_records(work->step);
    entry->message_bytes = has_records ? sizeof(struct lp_message) : 0;
    for (size_t i = 0; i < count; i++) {
        places[i].record = has_records ? entry->address + entry->message_bytes : 0;
        places[i].record_bytes = has_records ? lp_job_record_bytes(work, &entry->tasks[i]) : 0;
        entry->message_bytes += places[i].record_bytes;
    }
    for (size_t i = 0; i < count; i++)
        places[i].report = entry->address + entry->message_bytes + i * sizeof(struct lp_job_report);
}

lpcoll_result lp_outbox_add(struct lp_outbox *outbox, const struct lp_task_group *group,
                            lp_cu_address *address, struct lp_job_places *places)
{
    size_t task_bytes = group->reduction.task_count * sizeof(struct lp_task);
    struct lp_outbox_entry *entry = lp_allocate(1, sizeof *entry + task_bytes);
    if (!entry)
        return LPCOLL_ERROR_SYSTEM;
    entry->reduction = group->reduction;
    entry->launch = outbox->launched;
    entry->address = *address;
    memcpy(entry->tasks, group->tasks, task_bytes);
    place_tasks(entry, places);
    *address += bytes_of(entry);

    STAILQ_INSERT_TAIL(&outbox->entries, entry, link);
    if (!outbox->unfetched)
        outbox->unfetched = entry;
    outbox->added++;
    return LPCOLL_SUCCESS;
}

/* ---- Fetching ---- */

static lp_cu_event event_of(const struct lp_outbox *outbox, uint64_t launch)
{
    return outbox->workspace->launches[launch % LP_LAUNCH_EVENTS];
}

/* The entries of one launch lie end to end, so a slot takes one copy. */
static lpcoll_result fetch_slot(struct lp_outbox *outbox)
{
    struct lp_ring *ring = &outbox->workspace->downloads;
    const struct lp_outbox_entry *first = outbox->unfetched;
    if (outbox->followed <= first->launch) {
        LP_TRY(lp_ring_follow(ring, event_of(outbox, first->launch)));
        outbox->followed = first->launch + 1;
    }
    size_t bytes = 0;
    size_t entries = 0;
    size_t unsent = 0;
    struct lp_outbox_entry *entry = outbox->unfetched;
    do {
        bytes += bytes_of(entry);
        entries++;
        unsent += is_sent_from_ring(entry->reduction.work.step);
        entry = STAILQ_NEXT(entry, link);
    } while (entry && entry->launch == first->launch &&
             bytes + bytes_of(entry) <= LP_RING_SLOT_BYTES);
    outbox->unfetched = entry;
    outbox->slots[ring->queued % LP_DOWNLOAD_SLOTS].entries = entries;
    outbox->slots[ring->queued % LP_DOWNLOAD_SLOTS].unsent = unsent;
    return lp_ring_download(ring, first->address, bytes);
}

static lpcoll_result fill_free_slots(struct lp_outbox *outbox)
{
    const struct lp_ring *ring = &outbox->workspace->downloads;
    while (outbox->freed < ring->ended &&
           outbox->slots[outbox->freed % LP_DOWNLOAD_SLOTS].unsent == 0)
        outbox->freed++;
    while (outbox->unfetched && outbox->unfetched->launch < outbox->launched &&
           ring->queued - outbox->freed < LP_DOWNLOAD_SLOTS)
        LP_TRY(fetch_slot(outbox));
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_outbox_launched(struct lp_outbox *outbox, lp_cu_stream stream)
{
    LP_TRY(lp_cu_check(lp_cu.event_record(event_of(outbox, outbox->launched++), stream),
                       "record an event"));
    return fill_free_slots(outbox);
}

lp_cu_event lp_outbox_latest_launch(const struct lp_outbox *outbox)
{
    return event_of(outbox, outbox->launched - 1);
}

/* ---- Completing ---- */

/* `message` is the entry's copy in the ring. */
static lpcoll_result complete(struct lp_outbox_entry *entry, char *message)
{
    struct lp_reduction *reduction = &entry->reduction;
    const struct lp_work *work = &reduction->work;
    const struct lp_job_report *reports = (const void *)(message + entry->message_bytes);
    if (is_sent_from_ring(work->step))
        reduction->piece.produced = message;
    char *record = message + sizeof(struct lp_message);
    for (size_t i = 0; i < reduction->task_count; i++) {
        struct lp_task *task = &entry->tasks[i];
        if (reports[i].malformed)
            return lp_refuse_frame(reports[i].culprit);
        LP_TRY(lp_job_collect(&reports[i], work, task));
        task->produced = NULL;
        if (entry->message_bytes > 0) {
            task->produced = record + sizeof(struct lp_tile_prefix);
            record += lp_job_record_bytes(work, task);
        }
        LP_TRY(lp_reduction_collect(reduction, task));
        lp_reduction_measure(reduction, i, task);
    }
    lp_reduction_close(reduction);
    return LPCOLL_SUCCESS;
}

static void drop_oldest(struct lp_outbox *outbox)
{
    struct lp_outbox_entry *entry = STAILQ_FIRST(&outbox->entries);
    STAILQ_REMOVE_HEAD(&outbox->entries, link);
    free(entry);
    outbox->completed++;
}

lpcoll_result lp_outbox_poll(struct lp_outbox *outbox)
{
    struct lp_ring *ring = &outbox->workspace->downloads;
    uint64_t slot = ring->ended;
    LP_TRY(lp_ring_test(ring));
    char *message = lp_ring_slot(ring, slot);
    for (size_t i = 0; i < outbox->slots[slot % LP_DOWNLOAD_SLOTS].entries; i++) {
        struct lp_outbox_entry *entry = STAILQ_FIRST(&outbox->entries);
        LP_TRY(complete(entry, message));
        message += bytes_of(entry);
        drop_oldest(outbox);
    }
    return fill_free_slots(outbox);
}

lpcoll_result lp_outbox_release(struct lp_outbox *outbox, const void *message)
{
    uintptr_t offset = (uintptr_t)message - (uintptr_t)outbox->workspace->downloads.memory;
    if (offset / LP_RING_SLOT_BYTES >= LP_DOWNLOAD_SLOTS)
        return LPCOLL_SUCCESS;
    outbox->slots[offset / LP_RING_SLOT_BYTES].unsent--;
    return fill_free_slots(outbox);
}

void lp_outbox_clear(struct lp_outbox *outbox)
{
    while (!STAILQ_EMPTY(&outbox->entries))
        drop_oldest(outbox);
}
