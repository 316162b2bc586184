/* Logs the choices that an engine makes, for LPCOLL_LOG. */
#ifndef LP_ENGINE_LOG_H
#define LP_ENGINE_LOG_H

#include "engine/threads.h"
#include "link/links.h"

enum { LP_CALLS_LOGGED_KEPT = 256 };

struct lp_engine_log {
    const lpcoll_options *options;
    const struct lp_peers *peers;

    /* What has been logged; zero at first. */
    uint64_t call_hashes[LP_CALLS_LOGGED_KEPT];
    unsigned calls;
    unsigned link_kinds;
    bool wrong_base;
};

void lp_log_addresses(const struct lp_engine_log *log);

/* `threads` is how many the rank got. */
void lp_log_threads(const struct lp_engine_log *log, int threads);

/* Once in a process. */
void lp_log_slow_codec(const struct lp_engine_log *log, const struct lp_signature *signature,
                       const struct lp_slowness *slowness, int threads, bool between_hosts);

/* A warning the first time, since a program may well rely on the remedy. */
void lp_log_wrong_base(struct lp_engine_log *log, const struct lp_signature *signature,
                       size_t arrays);

/* For links that have just become ready. */
void lp_log_links(struct lp_engine_log *log, const struct lp_links *links, const int *peers,
                  int count);

/* Says nothing of a call that is like a recent one. */
void lp_log_call(struct lp_engine_log *log, const struct lp_signature *signature);

#endif
