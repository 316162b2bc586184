#include "cuda/workspace.h"

#include "cuda/wait.h"

/* So that calls of slightly different shapes do not each allocate. */
enum { GROWTH_BYTES = 4 * 1024 * 1024 };

static lpcoll_result reserve(struct lp_workspace *workspace, size_t bytes)
{
    if (bytes <= workspace->bytes)
        return LPCOLL_SUCCESS;
    int ordinal = workspace->device->ordinal;
    if (workspace->bytes > 0)
        lp_cuda_free(ordinal, workspace->memory);
    workspace->bytes = 0;
    bytes = lp_round_up(bytes, GROWTH_BYTES);
    LP_TRY(lp_cuda_allocate(ordinal, bytes, &workspace->memory));
    workspace->bytes = bytes;
    return LPCOLL_SUCCESS;
}

/* Gets what it still lacks, so one whose set-up failed can be tried again. */
static lpcoll_result set_up(struct lp_workspace *workspace, size_t bytes)
{
    LP_TRY(lp_ring_set_up(&workspace->uploads, LP_UPLOAD_SLOTS));
    LP_TRY(lp_ring_set_up(&workspace->downloads, LP_DOWNLOAD_SLOTS));
    for (size_t i = 0; i < LP_LAUNCH_EVENTS; i++)
        LP_TRY(lp_cu_need_event(&workspace->launches[i]));
    return reserve(workspace, bytes);
}

lpcoll_result lp_workspace_borrow(struct lp_cuda_device *device, size_t bytes,
                                  struct lp_workspace **workspace)
{
    pthread_mutex_lock(&device->lock);
    struct lp_workspace *found = device->idle_workspaces;
    if (found)
        device->idle_workspaces = found->next;
    pthread_mutex_unlock(&device->lock);
    if (!found && !(found = lp_allocate(1, sizeof *found)))
        return LPCOLL_ERROR_SYSTEM;
    found->device = device;
    lpcoll_result result = set_up(found, bytes);
    if (result == LPCOLL_SUCCESS)
        *workspace = found;
    else
        lp_workspace_return(found);
    return result;
}

bool lp_workspace_drain(const struct lp_workspace *workspace)
{
    return lp_cuda_drain_stream(workspace->uploads.stream) &&
           lp_cuda_drain_stream(workspace->downloads.stream);
}

void lp_workspace_return(struct lp_workspace *workspace)
{
    struct lp_cuda_device *device = workspace->device;
    pthread_mutex_lock(&device->lock);
    workspace->next = device->idle_workspaces;
    device->idle_workspaces = workspace;
    pthread_mutex_unlock(&device->lock);
}
