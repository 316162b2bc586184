/* The parser, through which lpcoll.Codec checks a codec and learns its canonical string. */
#include "codec/codec.h"

lpcoll_result lp_codec_canonical(const char *text, char *name, size_t capacity);
const char *lp_vector_path(void);
