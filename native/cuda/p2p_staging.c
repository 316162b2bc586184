#include "cuda/p2p_staging.h"

#include <stdlib.h>
#include <string.h>

/* Further sends fetch each frame when they need it. */
enum { MOST_READERS_AHEAD = LP_CUDA_SLOTS / 4, WINDOW_BYTES = LP_CUDA_COPY_SLOT_BYTES };

static lpcoll_result leave_with(lpcoll_result result)
{
    lp_cuda_leave();
    return result;
}

static lpcoll_result find_station(struct lp_courier *courier, struct lp_cuda_device *device,
                                  struct lp_cuda_station **station)
{
    for (*station = courier->stations; *station; *station = (*station)->next) {
        if ((*station)->device == device)
            return LPCOLL_SUCCESS;
    }
    LP_TRY(lp_station_borrow(device, courier->patience, station));
    (*station)->next = courier->stations;
    courier->stations = *station;
    return LPCOLL_SUCCESS;
}

static lpcoll_result begin(struct lp_courier *courier, struct lp_parcel *parcel, char *data)
{
    LP_TRY(find_station(courier, parcel->visit->device, &parcel->station));
    LP_TRY(lp_cuda_visit_move_in(parcel->visit, parcel->station));
    LP_TRY(lp_station_upload(parcel->station, data, parcel->early, parcel->early_bytes));
    lp_parcel_drop(parcel);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_parcel_open(struct lp_courier *courier, struct lp_parcel *parcel, char *data)
{
    if (parcel->station)
        return LPCOLL_SUCCESS;
    LP_TRY(lp_cuda_visit_test(parcel->visit));
    LP_TRY(lp_cuda_enter(parcel->visit->device));
    return leave_with(begin(courier, parcel, data));
}

/* ---- Sends ---- */

static lpcoll_result fetch_window(struct lp_parcel *parcel, const char *data, uint64_t total,
                                  int which)
{
    uint64_t offset = parcel->window_begin + (uint64_t)which * WINDOW_BYTES;
    parcel->windows[which] = NULL;
    if (offset >= total)
        return LPCOLL_SUCCESS;
    return lp_station_fetch(parcel->station, data + offset, LP_MIN(total - offset, WINDOW_BYTES),
                            &parcel->windows[which]);
}

static lpcoll_result read_windows(struct lp_courier *courier, struct lp_parcel *parcel,
                                  const char *data, uint64_t total, uint64_t offset, char *to,
                                  size_t bytes)
{
    for (uint64_t end = offset + bytes; offset < end && parcel->windows[0];) {
        uint64_t window_end = LP_MIN(parcel->window_begin + WINDOW_BYTES, total);
        size_t part = LP_MIN(end, window_end) - offset;
        LP_TRY(lp_slot_await(parcel->station, parcel->windows[0]));
        memcpy(to, parcel->windows[0]->memory + (offset - parcel->window_begin), part);
        to += part;
        offset += part;
        if (offset == window_end) {
            lp_slot_release(parcel->windows[0]);
            parcel->windows[0] = parcel->windows[1];
            parcel->window_begin = offset;
            LP_TRY(fetch_window(parcel, data, total, 1));
            courier->readers_ahead -= offset == total;
        }
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result read_bytes(struct lp_courier *courier, struct lp_parcel *parcel,
                                const char *data, uint64_t total, uint64_t offset, void *to,
                                size_t bytes)
{
    /* After its first frame a send may wait for ever, so until the second it holds no slot. */
    if (!parcel->windows[0] && offset > 0 && courier->readers_ahead < MOST_READERS_AHEAD) {
        courier->readers_ahead++;
        parcel->window_begin = offset;
        LP_TRY(fetch_window(parcel, data, total, 0));
        LP_TRY(fetch_window(parcel, data, total, 1));
    }
    return parcel->windows[0] ? read_windows(courier, parcel, data, total, offset, to, bytes)
                              : lp_station_download(parcel->station, to, data + offset, bytes);
}

lpcoll_result lp_parcel_read(struct lp_courier *courier, struct lp_parcel *parcel, const char *data,
                             uint64_t total, uint64_t offset, void *to, size_t bytes)
{
    LP_TRY(lp_cuda_enter(parcel->visit->device));
    return leave_with(read_bytes(courier, parcel, data, total, offset, to, bytes));
}

/* ---- Receives ---- */

lpcoll_result lp_parcel_write(struct lp_parcel *parcel, char *data, uint64_t offset,
                              struct lp_bytes from)
{
    if (parcel->station) {
        LP_TRY(lp_cuda_enter(parcel->visit->device));
        return leave_with(lp_station_upload(parcel->station, data + offset, from.data, from.size));
    }
    parcel->early = malloc(from.size);
    if (!parcel->early)
        return lp_fail_errno("cannot keep a message until its array is ready");
    memcpy(parcel->early, from.data, from.size);
    parcel->early_bytes = from.size;
    return LPCOLL_SUCCESS;
}

/* ---- Ending ---- */

lpcoll_result lp_parcel_close(struct lp_parcel *parcel)
{
    LP_TRY(lp_cuda_enter(parcel->visit->device));
    return leave_with(lp_cuda_visit_move_out(parcel->visit, parcel->station));
}

void lp_parcel_drop(struct lp_parcel *parcel)
{
    free(parcel->early);
    parcel->early = NULL;
    parcel->early_bytes = 0;
}

void lp_courier_close(struct lp_courier *courier)
{
    for (struct lp_cuda_station *station; (station = courier->stations);) {
        courier->stations = station->next;
        bool entered = lp_cuda_enter_quietly(station->device);
        lp_station_return(station);
        if (entered)
            lp_cuda_leave();
    }
    courier->readers_ahead = 0;
}
