#include "base/text.h"

#include <string.h>

static const char *skip_space(const char *text)
{
    while (*text == ' ' || (*text >= '\t' && *text <= '\r'))
        text++;
    return text;
}

static char lower(char letter)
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
    text = skip_space(text);
    while (*text && length + 1 < capacity) {
        const char *next = skip_space(text);
        if (next == text)
            copy[length++] = lower(*next++);
        else if (!is_separator(text[-1]) && !is_separator(*next))
            copy[length++] = ' ';
        text = next;
    }
    copy[length] = '\0';
    return !*skip_space(text);
}

bool lp_text_is(const char *text, const char *word)
{
    for (text = skip_space(text); *word; text++, word++)
        if (lower(*text) != *word)
            return false;
    return !*skip_space(text);
}
