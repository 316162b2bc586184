/* Assertions for the C tests. Unlike assert(), they stay on in release builds. */
#ifndef LP_TESTS_CHECK_H
#define LP_TESTS_CHECK_H

#include <stdio.h>
#include <stdlib.h>

#include "lpcoll.h"

enum { EXIT_SKIPPED = 77 };

/* CHECK(condition, format, ...) ends the test with the message if the condition is false. */
#define CHECK(condition, ...)                                                                      \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s: ", __FILE__, __LINE__, #condition);                        \
            fprintf(stderr, __VA_ARGS__);                                                          \
            fputc('\n', stderr);                                                                   \
            exit(EXIT_FAILURE);                                                                    \
        }                                                                                          \
    } while (0)

#define CHECK_OK(call) CHECK((call) == LPCOLL_SUCCESS, "%s", lpcoll_last_error())

#endif
