#include "base/key.h"

#include <string.h>

#include "base/error.h"
#include "base/openssl.h"
#include "base/text.h"

/* Whoever has seen a handshake can try guesses at leisure, and each takes this many rounds. */
enum { ROUNDS = 50000 };

static const char salt[] = "lpcoll pre-shared key 1";

static size_t length_without_end_space(const char *text, size_t length)
{
    while (length > 0 && lp_text_skip_space(&text[length - 1]) != &text[length - 1])
        length--;
    return length;
}

/* A file leaves its newline, and an environment file may leave its quotes. Returns the length. */
static size_t trim(const char **text)
{
    const char *start = lp_text_skip_space(*text);
    size_t length = length_without_end_space(start, strlen(start));
    bool is_quoted = length >= 2 && strchr("\"'", *start) && start[length - 1] == *start;
    *text = start + is_quoted;
    return is_quoted ? length - 2 : length;
}

static bool hmac(const unsigned char key[LP_KEY_BYTES], const void *message, size_t bytes,
                 unsigned char result[LP_KEY_BYTES])
{
    return lp_openssl.HMAC(lp_openssl.EVP_sha256(), key, LP_KEY_BYTES, message, bytes, result,
                           NULL) != NULL;
}

lpcoll_result lp_key_derive(const char *text, struct lp_key *key)
{
    lp_key_wipe(key);
    if (!text)
        return LPCOLL_SUCCESS;
    size_t length = trim(&text);
    if (length < LP_SHORTEST_KEY)
        return lp_fail_argument("the key (key= or LPCOLL_KEY) is %s; give %d or more characters, "
                                "such as those of `openssl rand -hex 32`",
                                length ? "too short" : "empty", LP_SHORTEST_KEY);
    LP_TRY(lp_openssl_load());
    unsigned char root[LP_KEY_BYTES];
    key->is_set = lp_openssl.PKCS5_PBKDF2_HMAC(text, (int)length, salt, sizeof salt - 1, ROUNDS,
                                               lp_openssl.EVP_sha256(), sizeof root, root) &&
                  hmac(root, "tls", strlen("tls"), key->psk) &&
                  hmac(root, "check", strlen("check"), key->checking);
    explicit_bzero(root, sizeof root);
    return key->is_set ? LPCOLL_SUCCESS : lp_openssl_fail("derive the key");
}

void lp_key_wipe(struct lp_key *key)
{
    explicit_bzero(key, sizeof *key);
}

lpcoll_result lp_key_check(const struct lp_key *key, const void *message, size_t bytes,
                           struct lp_secret *check)
{
    unsigned char whole[LP_KEY_BYTES];
    if (!hmac(key->checking, message, bytes, whole))
        return lp_openssl_fail("check the key");
    memcpy(check, whole, sizeof *check);
    return LPCOLL_SUCCESS;
}
