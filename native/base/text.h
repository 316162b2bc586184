/* Options as people type them. Only ASCII is folded, whatever locale the program has set. */
#ifndef LP_BASE_TEXT_H
#define LP_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>

char lp_text_lower(char letter);
const char *lp_text_skip_space(const char *text);

/* Copies `text` in lower case, without the white space at its ends and around ':', '=' and ','.
 * Other white space becomes one blank. Returns false if the copy was cut to fit `capacity`. */
bool lp_text_normalize(const char *text, char *copy, size_t capacity);

/* Whether `text` is `word`, but for case and white space at its ends. */
bool lp_text_is(const char *text, const char *word);

#endif
