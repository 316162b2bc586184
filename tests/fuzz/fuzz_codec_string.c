/* A codec string is refused, or else it has a canonical name and works. */
#include "codec/codec.h"
#include "fuzz.h"

enum { COUNT = 70 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = copy_of(data, size, 1);
    struct lp_codec codec;
    lpcoll_result result = lp_codec_parse(text, &codec);
    CHECK(result == LPCOLL_SUCCESS || result == LPCOLL_ERROR_ARGUMENT, "%d", result);
    if (result == LPCOLL_SUCCESS) {
        struct lp_codec again;
        CHECK_OK(lp_codec_parse(codec.name, &again));
        CHECK(strcmp(codec.name, again.name) == 0, "%s became %s", codec.name, again.name);

        float values[COUNT];
        for (int i = 0; i < COUNT; i++)
            values[i] = (float)(i * i % 23 - 11) / 7;
        CHECK_OK(lpcoll_quantize(values, values, COUNT, LPCOLL_FLOAT32, text));
    }
    free(text);
    return 0;
}
