#include "transport/verbs/sysfs.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *lp_sysfs_root(void)
{
    const char *root = secure_getenv("SYSFS_PATH");
    return root ? root : "/sys";
}

glob_t lp_sysfs_find(const char *pattern)
{
    char whole[PATH_MAX];
    snprintf(whole, sizeof whole, "%s/%s", lp_sysfs_root(), pattern);
    glob_t found = {0};
    glob(whole, 0, NULL, &found);
    return found;
}

struct lp_sysfs_text lp_sysfs_read(const char *path_format, ...)
{
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);

    struct lp_sysfs_text line = {""};
    FILE *file = fopen(path, "re");
    if (!file)
        return line;
    if (!fgets(line.text, sizeof line.text, file))
        line.text[0] = '\0';
    fclose(file);
    line.text[strcspn(line.text, "\n")] = '\0';
    return line;
}

struct lp_sysfs_text lp_sysfs_link(const char *path_format, ...)
{
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);

    struct lp_sysfs_text name = {""};
    char target[PATH_MAX] = "";
    if (readlink(path, target, sizeof target - 1) > 0)
        snprintf(name.text, sizeof name.text, "%.*s", NAME_MAX, basename(target));
    return name;
}
