#include "control/survey.h"

#include <stdlib.h>

#include "control/tree.h"

void lp_survey_free(struct lp_survey *survey)
{
    free(survey->reports);
}

void lp_survey_begin(struct lp_survey *survey, uint64_t call)
{
    if (call <= survey->call)
        return;
    survey->call = call;
    survey->uninformed = ~0U;
    survey->count = survey->forwarded = 0;
    atomic_store(&survey->is_complete, false);
    atomic_store(&survey->due, call);
}

static bool is_well_formed(const struct lp_survey *survey, const struct lp_report *report)
{
    if (report->rank < survey->rank || report->link_count > LP_REPORT_LINKS ||
        report->rank - survey->rank >= lp_tree_subtree_size(survey->rank, survey->size))
        return false;
    for (int i = 0; i < report->link_count; i++) {
        if (report->links[i].peer < 0 || report->links[i].peer >= survey->size)
            return false;
    }
    return true;
}

bool lp_survey_add(struct lp_survey *survey, const struct lp_report *report)
{
    if (!is_well_formed(survey, report))
        return false;
    int expected = lp_tree_subtree_size(survey->rank, survey->size);
    if (report->call != survey->call || survey->count == expected)
        return true;
    if (report->rank == survey->rank)
        atomic_store(&survey->due, 0);
    if (!survey->reports)
        survey->reports = calloc((size_t)expected, sizeof *report);
    if (survey->reports) /* a job need not end for want of a survey */
        survey->reports[survey->count++] = *report;
    atomic_store(&survey->is_complete, survey->rank == 0 && survey->count == expected);
    return true;
}

void lp_survey_serve(struct lp_survey *survey, struct lp_neighbour *neighbour)
{
    if (lp_tree_parent(neighbour->rank) == survey->rank) {
        unsigned distance = (unsigned)(neighbour->rank - survey->rank);
        if (survey->uninformed & distance && lp_neighbour_flush(neighbour)) {
            survey->uninformed &= ~distance;
            lp_neighbour_send(neighbour, LP_SURVEY, &survey->call, sizeof survey->call);
        }
    } else if (lp_tree_parent(survey->rank) == neighbour->rank) {
        while (survey->forwarded < survey->count && lp_neighbour_flush(neighbour))
            lp_neighbour_send(neighbour, LP_REPORT, &survey->reports[survey->forwarded++],
                              sizeof *survey->reports);
    }
}
