/* The background thread that connects ranks and keeps their control links. failure.h draws the
 * conclusions from what it learns. Every function is safe from any thread. */
#ifndef LP_CONTROL_MONITOR_H
#define LP_CONTROL_MONITOR_H

#include "bootstrap/connector.h"
#include "control/failure.h"
#include "control/gossip.h"

/* Starts connecting the control links. The peers and options must outlive lp_monitor_stop. Unless
 * *monitor is NULL, stop and destroy it even after a failure. */
lpcoll_result lp_monitor_start(const struct lp_peers *peers, const lpcoll_options *options,
                               struct lp_monitor **monitor);

/* Tells the other ranks that this one has left, and closes every socket. */
void lp_monitor_stop(struct lp_monitor *monitor);
void lp_monitor_destroy(struct lp_monitor *monitor);

/* Rung on a new connection and on a notice. The thread that serves the channel clears it. */
int lp_monitor_doorbell(const struct lp_monitor *monitor, enum lp_channel channel);

/* ---- Connections ---- */

/* A rank other than `excused` whose control link has never been up, or LP_NO_RANK. */
int lp_monitor_missing_neighbour(struct lp_monitor *monitor, int excused);

/* Has the pair connect, unless it is doing so already. It is enough that one end asks. */
lpcoll_result lp_monitor_dial(struct lp_monitor *monitor, int peer, enum lp_channel channel);

/* That connection, or -1 while there is none. It stays the monitor's. */
int lp_monitor_socket(struct lp_monitor *monitor, int peer, enum lp_channel channel);

/* The same two for a further socket, as in sockets.h. */
lpcoll_result lp_monitor_dial_rail(struct lp_monitor *monitor, struct lp_connection connection,
                                   const struct lp_address *from, const struct lp_address *to);
lpcoll_result lp_monitor_rail_socket(struct lp_monitor *monitor, struct lp_connection connection,
                                     int *fd);

/* Whether dialling has been given up. On a payload channel, that is reported as a loss too. */
bool lp_monitor_is_unreachable(struct lp_monitor *monitor, int peer, enum lp_channel channel);

/* As lp_monitor_socket, but the connection becomes the caller's. */
int lp_monitor_take_socket(struct lp_monitor *monitor, int peer, enum lp_channel channel);

/* As lp_peers_open_port, for the monitor's own peers. Both give the caller a reference; the second
 * returns NULL unless the port is open. */
lpcoll_result lp_monitor_open_port(struct lp_monitor *monitor, struct lp_peers *peers,
                                   struct lp_port **port);
struct lp_port *lp_monitor_port(struct lp_monitor *monitor);

/* ---- Calls ---- */

/* Ends the call that lp_monitor_enter began. */
void lp_monitor_finish(struct lp_monitor *monitor, double now);

/* A count that rises while collectives move, and with each that finishes. */
void lp_monitor_note_progress(struct lp_monitor *monitor);
uint64_t lp_monitor_progress(const struct lp_monitor *monitor);

/* The options' timeout, which may be changed. That holds for the calls in progress too. */
double lp_monitor_timeout(const struct lp_monitor *monitor);
void lp_monitor_set_timeout(struct lp_monitor *monitor, double seconds);
void lp_monitor_limit_timeout(struct lp_monitor *monitor, double seconds);

/* Whether the rank is known to have closed or died. */
bool lp_monitor_has_ended(struct lp_monitor *monitor, int peer);

/* Of the ranks that are known to have closed, the earliest call that one has not finished, or
 * LP_NO_DEPARTURE. */
#define LP_NO_DEPARTURE UINT64_MAX
uint64_t lp_monitor_first_departure(struct lp_monitor *monitor);

/* Whether a rank may soon count as lost. */
bool lp_monitor_is_in_doubt(const struct lp_monitor *monitor);

/* Whether all other ranks are gone, for certain or as it seems. */
bool lp_monitor_is_alone(struct lp_monitor *monitor);

/* Pings the neighbours to compare calls; returns who, by their earlier acks, is holding up. */
struct lp_suspect lp_monitor_ask(struct lp_monitor *monitor);

/* ---- The flight recorder ---- */

/* As lp_recorder_note_message. */
void lp_monitor_note_message(struct lp_monitor *monitor, const char *description);

/* Appends this rank's latest calls to the message in `text`, and where the suspect is. */
void lp_monitor_explain_stall(struct lp_monitor *monitor, const struct lp_suspect *suspect,
                              char *text, size_t bytes);

/* ---- Surveys and clocks ---- */

/* For the members that need no lock. Once it is complete, its reports stay until the next. */
const struct lp_survey *lp_monitor_survey(const struct lp_monitor *monitor);
void lp_monitor_begin_survey(struct lp_monitor *monitor, uint64_t call);
void lp_monitor_report(struct lp_monitor *monitor, const struct lp_report *report);

/* As far as it is known. Asking keeps it up to date. */
struct lp_clock_offset lp_monitor_clock_offset(struct lp_monitor *monitor);

#endif
