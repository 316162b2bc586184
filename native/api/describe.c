#include "api/describe.h"

#include "api/comm.h"
#include "base/tls.h"
#include "cuda/device.h"

char *lp_describe_host(void)
{
    char *text = NULL;
    size_t bytes = 0;
    FILE *report = open_memstream(&text, &bytes);
    if (!report)
        return NULL;
    fprintf(report, "[build]\nvector path: %s\nalgorithms:", lp_vector_path());
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++)
        fprintf(report, " %s", lp_algorithms[i]->name);
    fprintf(report, "\ntransports: %s\n", lp_transport_names((1U << LP_TRANSPORT_COUNT) - 1));
    lp_transports_describe(report);
    lp_tls_describe(report);
    lp_cuda_describe(report);
    fputs("[interfaces]\n", report);
    lp_addresses_describe(report);
    fclose(report);
    return text;
}

char *lp_describe_link(const lpcoll_comm *comm, int peer)
{
    const struct lp_link *link = &comm->engine.links.to[peer];
    const struct lp_link_notes *notes = &link->notes;
    char rails[LP_RAILS_TEXT_BYTES];
    lp_link_describe_rails(link, rails);
    char *text = NULL;
    if (asprintf(&text, "%s\n%s\n%s\n%s%s", comm->engine.peers.info[peer].host_name,
                 lp_transport_names(link->kind), rails,
                 notes->passed_over ? notes->passed_over : "",
                 notes->failed_rails ? notes->failed_rails : "") < 0)
        return NULL;
    return text;
}
