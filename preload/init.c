/* The job's start, in MPI_Init, and its end, in MPI_Finalize. */
#include <fenv.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "communicators.h"
#include "job.h"
#include "report.h"

/* Ranks leave MPI_Init together, so one that takes longer is not coming. */
enum { ARRIVAL_SECONDS = 20 };

/* ---- Agreeing ---- */

/* A rank without the library or the codec makes none of the calls below. A nonblocking barrier
 * can be given up, and carries no data that the program's own first call could receive. */
static bool all_ranks_arrive(void)
{
    MPI_Request barrier;
    int result = lp_mpi.Ibarrier(lp_mpi.comm_world, &barrier);
    /* Pauses are counted, not timed: a job that is suspended here has not failed. */
    for (int pauses = 0; result == MPI_SUCCESS && pauses < ARRIVAL_SECONDS * 1000; pauses++) {
        int done = 0;
        result = lp_mpi.Test(&barrier, &done, MPI_STATUS_IGNORE);
        if (done)
            return result == MPI_SUCCESS;
        usleep(1000);
    }
    return false;
}

/* The barrier fails if it meets a nonblocking collective of such a rank's program. Open MPI makes
 * one for each new communicator. */
static void await_all_ranks(void)
{
    MPI_Errhandler initial;
    lp_mpi.Comm_get_errhandler(lp_mpi.comm_world, &initial);
    lp_mpi.Comm_set_errhandler(lp_mpi.comm_world, lp_mpi.errors_return);
    if (!all_ranks_arrive())
        lp_job_abort("some ranks lack LPCOLL_CODEC, or liblpcoll-mpi.so in LD_PRELOAD; all need "
                     "both. Open MPI passes them to other hosts with mpirun -x LD_PRELOAD -x "
                     "LPCOLL_CODEC");
    lp_mpi.Comm_set_errhandler(lp_mpi.comm_world, initial);
    lp_mpi.Errhandler_free(&initial);
}

/* Collective. If any rank has a problem, the first of them says so, and all exit. */
static void stop_on(const char *problem)
{
    int64_t own = problem[0] ? lp_job.rank : lp_job.size;
    int64_t first = 0;
    lp_mpi.Allreduce(&own, &first, 1, lp_mpi.type_int64, lp_mpi.op_min, lp_mpi.comm_world);
    if (first == lp_job.size)
        return;
    if (first == lp_job.rank)
        lp_say("%s", problem);
    lp_mpi.Finalize();
    exit(EXIT_FAILURE);
}

static void agree_on_settings(void)
{
    char problem[LP_MESSAGE_BYTES] = "";
    lp_settings_read(&lp_job.settings, problem);
    stop_on(problem);

    struct lp_settings first = lp_job.settings;
    lp_mpi.Bcast(&first, sizeof first, lp_mpi.type_byte, 0, lp_mpi.comm_world);
    lp_settings_compare(&lp_job.settings, lp_job.rank, &first, problem);
    stop_on(problem);
}

/* ---- Starting and ending ---- */

static int allgather(void *context, const void *mine, void *all, size_t bytes)
{
    (void)context;
    return lp_mpi.Allgather(mine, (int)bytes, lp_mpi.type_byte, all, (int)bytes, lp_mpi.type_byte,
                            lp_job.world);
}

/* MPI_Finalize first deletes the attributes of MPI_COMM_SELF, the oldest last. So this comes after
 * the sums that the program makes in callbacks of its own, and while MPI still works. */
static int on_finalize(MPI_Comm comm, int key, void *value, void *state)
{
    (void)comm, (void)key, (void)value, (void)state;
    lp_job.min_count = INT64_MAX;
    lp_workers_finish();
    fenv_t programs;
    feholdexcept(&programs);
    lp_report_print();
    lp_mpi.Barrier(lp_job.world); /* no rank needs this one any longer */
    lpcoll_comm_destroy(lp_job.lpcoll);
    fesetenv(&programs);
    lp_mpi.Comm_free(&lp_job.world);
    lp_mpi.Comm_free(&lp_job.self);
    return MPI_SUCCESS;
}

static int copy_nothing(MPI_Comm comm, int key, void *state, void *value, void *copy, int *flag)
{
    (void)comm, (void)key, (void)state, (void)value, (void)copy;
    *flag = 0;
    return MPI_SUCCESS;
}

static void start_job(void)
{
    lp_mpi.Comm_rank(lp_mpi.comm_world, &lp_job.rank);
    lp_mpi.Comm_size(lp_mpi.comm_world, &lp_job.size);
    await_all_ranks();
    agree_on_settings();

    lp_mpi.Comm_dup(lp_mpi.comm_world, &lp_job.world);
    lp_mpi.Comm_dup(lp_mpi.comm_self, &lp_job.self);
    if (lp_job_connect(lp_job.rank, lp_job.size, allgather, NULL, &lp_job.lpcoll) != LPCOLL_SUCCESS)
        lp_job_abort(lpcoll_last_error());
    lp_communicators_start();
    int keyval = 0;
    lp_mpi.Comm_create_keyval(copy_nothing, on_finalize, &keyval, NULL);
    lp_mpi.Comm_set_attr(lp_mpi.comm_self, keyval, NULL);

    lp_job.min_count = lp_job.settings.min_values / 2; /* a complex element has two */
    if (lp_job.rank == 0)
        lp_say("MPI sums of %" PRId64 " or more floating-point values use codec %s",
               lp_job.settings.min_values, lp_job.settings.codec);
}

static int after_init(int result)
{
    if (result == MPI_SUCCESS && lp_settings_are_given()) {
        /* The program may trap floating-point exceptions, and new threads would inherit that. */
        fenv_t programs;
        feholdexcept(&programs);
        start_job();
        fesetenv(&programs);
    }
    return result;
}

int MPI_Init(int *argc, char ***argv)
{
    return after_init(lp_mpi.Init(argc, argv));
}
LP_PMPI_ALIAS(Init);

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    return after_init(lp_mpi.Init_thread(argc, argv, required, provided));
}
LP_PMPI_ALIAS(Init_thread);
