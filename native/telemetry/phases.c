#include "telemetry/phases.h"

#include "base/util.h"

static const double long_wait_seconds = 1e-3, stretch_seconds = 2e-3;
static const double negligible_seconds = 0.25e-3; /* beside another phase */

static double length_of(const struct lp_phase *phase)
{
    return phase->until - phase->since;
}

static struct lp_phase empty_at(double time)
{
    return (struct lp_phase){LP_PHASE_TRANSFER, LP_NO_RANK, .since = time, .until = time};
}

static void append(struct lp_phases *phases, struct lp_phase next)
{
    struct lp_phase *joined = &phases->joined;
    bool is_alike =
        next.kind == joined->kind && (next.kind != LP_PHASE_WAIT || next.peer == joined->peer);
    if (length_of(joined) > 0 && (is_alike || length_of(&next) < negligible_seconds)) {
        joined->until = next.until;
        joined->wait_seconds += next.wait_seconds;
        joined->codec_seconds += next.codec_seconds;
    } else {
        if (length_of(joined) > 0)
            phases->emit(phases->context, joined);
        *joined = next;
    }
    phases->stretch = empty_at(next.until);
}

static void end_stretch(struct lp_phases *phases, double until)
{
    struct lp_phase stretch = phases->stretch;
    stretch.until = LP_MAX(until, stretch.since);
    double rest = length_of(&stretch) - stretch.wait_seconds - stretch.codec_seconds;
    if (stretch.codec_seconds > LP_MAX(stretch.wait_seconds, rest))
        stretch.kind = LP_PHASE_CODEC;
    else if (stretch.wait_seconds > rest)
        stretch.kind = LP_PHASE_WAIT;
    append(phases, stretch);
}

static void end_stretch_if_long(struct lp_phases *phases, double now)
{
    if (now - phases->stretch.since >= stretch_seconds)
        end_stretch(phases, now);
}

void lp_phases_begin(struct lp_phases *phases, double now)
{
    phases->joined = phases->stretch = empty_at(now);
}

void lp_phases_add_wait(struct lp_phases *phases, struct lp_pause pause)
{
    double since = LP_MAX(pause.since, phases->stretch.since);
    double seconds = pause.until - pause.since;
    if (pause.until - since >= long_wait_seconds) {
        end_stretch(phases, since);
        append(phases,
               (struct lp_phase){LP_PHASE_WAIT, pause.peer, since, pause.until, seconds, 0});
        return;
    }
    phases->stretch.wait_seconds += seconds;
    phases->stretch.peer = pause.peer;
    end_stretch_if_long(phases, pause.until);
}

/* Work on other threads or a GPU may have begun in an earlier phase, which stays as it is. */
void lp_phases_add_codec(struct lp_phases *phases, double since, double until)
{
    phases->stretch.codec_seconds += LP_MAX(until - LP_MAX(since, phases->stretch.since), 0);
    end_stretch_if_long(phases, until);
}

void lp_phases_add_stream(struct lp_phases *phases, double now)
{
    append(phases, (struct lp_phase){LP_PHASE_STREAM, LP_NO_RANK, .since = phases->stretch.since,
                                     .until = now});
}

void lp_phases_end(struct lp_phases *phases, double now)
{
    end_stretch(phases, now);
    if (length_of(&phases->joined) > 0)
        phases->emit(phases->context, &phases->joined);
}
