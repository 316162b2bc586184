#include "base/text.h"

#include <string.h>

const char *lp_text_skip_space(const char *text)
{
    while (*text == ' ' || (*text >= '\t' && *text <= '\r'))
        text++;
    return text;
}

char lp_text_lower(char letter)
{
    return (char)(letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter);
}

/* The end of the text counts as one. */
static bool is_separator(char letter)
{
    return strchr(":=,", letter) != NULL;
}

bool lp_text_normalize(const char *text, char *copy, size_t capacity)
{
    size_t length = 0;
    text = lp_text_skip_space(text);
    while (*text && length + 1 < capacity) {
        const char *next = lp_text_skip_space(text);
        if (next == text)
            copy[length++] = lp_text_lower(*next++);
        else if (!is_separator(text[-1]) && !is_separator(*next))
            copy[length++] = ' ';
        text = next;
    }
    copy[length] = '\0';
    return !*lp_text_skip_space(text);
}

bool lp_text_is(const char *text, const char *word)
{
    for (text = lp_text_skip_space(text); *word; text++, word++)
        if (lp_text_lower(*text) != lp_text_lower(*word))
            return false;
    return !*lp_text_skip_space(text);
}
