#include "sim/predictor.h"

struct lp_model;
extern const double lp_payload_share;
lpcoll_result lp_read_link(const char *text, double *bits_per_second, double *round_trip);
lpcoll_result lp_predictor_create(int size, const uint64_t *host_ids, struct lp_model **model);
lpcoll_result lp_predict(struct lp_model *model, double bits_per_second, double round_trip,
                         bool over_rdma, uint64_t count, const char *codec, const char **algorithm,
                         double *seconds);
