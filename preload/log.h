/* Messages to the user. */
#ifndef LP_PRELOAD_LOG_H
#define LP_PRELOAD_LOG_H

enum { LP_MESSAGE_BYTES = 1024 };

/* Writes one line to standard error, in one piece, since ranks share it. */
__attribute__((format(printf, 1, 2))) void lp_say(const char *format, ...);

#endif
