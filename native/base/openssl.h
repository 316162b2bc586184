/* The part of OpenSSL that lpcoll uses, loaded at run time. Versions 1.1.1 to 4 agree on it. */
#ifndef LP_BASE_OPENSSL_H
#define LP_BASE_OPENSSL_H

#include <stddef.h>
#include <stdint.h>

#include "lpcoll.h"

struct lp_bio;
struct lp_bio_method;
struct lp_digest;
struct lp_ssl;
struct lp_ssl_context;
struct lp_ssl_method;

/* Each is OpenSSL's constant of that name. */
enum {
    LP_BIO_CTRL_FLUSH = 11,
    LP_BIO_FLAGS_READ = 0x01,
    LP_BIO_FLAGS_SHOULD_RETRY = 0x08,
    LP_BIO_TYPE_SOURCE_SINK = 0x400,
    LP_OPENSSL_INIT_NO_ATEXIT = 0x80000,
    LP_SSL_CTRL_MODE = 33,
    LP_SSL_CTRL_SET_SESS_CACHE_MODE = 44,
    LP_SSL_CTRL_SET_MIN_PROTO_VERSION = 123,
    LP_SSL_CTRL_SET_MAX_PROTO_VERSION = 124,
    LP_SSL_KEY_UPDATE_NOT_REQUESTED = 0,
    LP_SSL_MODE_RELEASE_BUFFERS = 0x10,
    LP_SSL_OP_ALLOW_NO_DHE_KEX = 0x400,
    LP_SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER = 1047,
    LP_SSL_R_TLSV1_ALERT_DECRYPT_ERROR = 1051,
    LP_SSL_SESS_CACHE_OFF = 0,
    LP_SSL_VERIFY_PEER = 1,
    LP_TLS1_3_VERSION = 0x0304,
};

typedef unsigned lp_psk_client_fn(struct lp_ssl *ssl, const char *hint, char *identity,
                                  unsigned identity_room, unsigned char *psk, unsigned psk_room);
typedef unsigned lp_psk_server_fn(struct lp_ssl *ssl, const char *identity, unsigned char *psk,
                                  unsigned psk_room);

/* The result, the name and the parameters of each. */
/* clang-format off */
#define LP_OPENSSL_FUNCTIONS(X)                                                                    \
    X(void, BIO_clear_flags, struct lp_bio *, int)                                                 \
    X(void *, BIO_get_data, struct lp_bio *)                                                       \
    X(struct lp_bio_method *, BIO_meth_new, int, const char *)                                     \
    X(int, BIO_meth_set_ctrl, struct lp_bio_method *, long (*)(struct lp_bio *, int, long, void *))\
    X(int, BIO_meth_set_read, struct lp_bio_method *, int (*)(struct lp_bio *, char *, int))       \
    X(int, BIO_meth_set_write, struct lp_bio_method *, int (*)(struct lp_bio *, const char *, int))\
    X(struct lp_bio *, BIO_new, const struct lp_bio_method *)                                      \
    X(void, BIO_set_data, struct lp_bio *, void *)                                                 \
    X(void, BIO_set_flags, struct lp_bio *, int)                                                   \
    X(void, BIO_set_init, struct lp_bio *, int)                                                    \
    X(void, ERR_clear_error, void)                                                                 \
    X(unsigned long, ERR_peek_last_error, void)                                                    \
    X(const char *, ERR_reason_error_string, unsigned long)                                        \
    X(const struct lp_digest *, EVP_sha256, void)                                                  \
    X(unsigned char *, HMAC, const struct lp_digest *, const void *, int, const void *, size_t,    \
      unsigned char *, unsigned *)                                                                 \
    X(int, OPENSSL_init_ssl, uint64_t, const void *)                                               \
    X(const char *, OpenSSL_version, int)                                                          \
    X(int, PKCS5_PBKDF2_HMAC, const char *, int, const void *, int, int, const struct lp_digest *, \
      int, unsigned char *)                                                                        \
    X(unsigned long, SSL_CTX_clear_options, struct lp_ssl_context *, unsigned long)                \
    X(long, SSL_CTX_ctrl, struct lp_ssl_context *, int, long, void *)                              \
    X(struct lp_ssl_context *, SSL_CTX_new, const struct lp_ssl_method *)                          \
    X(int, SSL_CTX_set_ciphersuites, struct lp_ssl_context *, const char *)                        \
    X(int, SSL_CTX_set_num_tickets, struct lp_ssl_context *, size_t)                               \
    X(void, SSL_CTX_set_psk_client_callback, struct lp_ssl_context *, lp_psk_client_fn *)          \
    X(void, SSL_CTX_set_psk_server_callback, struct lp_ssl_context *, lp_psk_server_fn *)          \
    X(int, SSL_do_handshake, struct lp_ssl *)                                                      \
    X(void, SSL_free, struct lp_ssl *)                                                             \
    X(struct lp_bio *, SSL_get_rbio, const struct lp_ssl *)                                        \
    X(int, SSL_key_update, struct lp_ssl *, int)                                                   \
    X(struct lp_ssl *, SSL_new, struct lp_ssl_context *)                                           \
    X(int, SSL_pending, const struct lp_ssl *)                                                     \
    X(int, SSL_read, struct lp_ssl *, void *, int)                                                 \
    X(int, SSL_session_reused, const struct lp_ssl *)                                              \
    X(void, SSL_set_accept_state, struct lp_ssl *)                                                 \
    X(void, SSL_set_bio, struct lp_ssl *, struct lp_bio *, struct lp_bio *)                        \
    X(void, SSL_set_connect_state, struct lp_ssl *)                                                \
    X(void, SSL_set_verify, struct lp_ssl *, int, void *)                                          \
    X(int, SSL_write, struct lp_ssl *, const void *, int)                                          \
    X(const struct lp_ssl_method *, TLS_method, void)
/* clang-format on */

#define LP_OPENSSL_MEMBER(result, name, ...) result (*(name))(__VA_ARGS__);

/* Valid once lp_openssl_load() has succeeded. */
extern struct lp_openssl {
    LP_OPENSSL_FUNCTIONS(LP_OPENSSL_MEMBER)
} lp_openssl;

lpcoll_result lp_openssl_load(void);

/* Records that OpenSSL cannot do `what`, with its own reason. */
lpcoll_result lp_openssl_fail(const char *what);

#endif
