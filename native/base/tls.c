#include "base/tls.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/openssl.h"
#include "base/util.h"

enum {
    RECORD_BYTES = 16 * 1024, /* of contents, at most */
    RECORDS_AT_ONCE = 4,      /* in one system call */
    SLACK_BYTES = 1024,       /* for their headers and tags, and a key update */
    WIRE_BYTES = RECORDS_AT_ONCE * RECORD_BYTES + SLACK_BYTES,
    ALERT_RECORD = 21,
    HANDSHAKE_RECORD = 22,
};

unsigned lp_tls_records_per_key = 1U << 23;

static const char identity[] = "lpcoll key 1";

/* What OpenSSL reads in one call: a copy of bytes that are still in the socket. */
struct input {
    size_t size, used;
    size_t wanted;   /* contents that the caller has room for */
    bool is_dry;     /* the socket has no more */
    bool is_starved; /* and OpenSSL has asked for more */
    int cause;       /* why it has none: an errno, or 0 for its end */
    unsigned char bytes[WIRE_BYTES];
};

/* What OpenSSL writes in one call. */
struct output {
    size_t size;
    unsigned char bytes[WIRE_BYTES];
};

struct lp_tls {
    struct lp_fd_attachment attachment;
    int fd;
    struct lp_ssl *ssl;
    unsigned char psk[LP_KEY_BYTES]; /* until the handshake is over */
    bool owes_hello, has_heard, was_offered_key, is_established;
    int failure; /* an errno that every later call returns; or 0 */

    struct input *input;
    size_t to_discard; /* bytes that OpenSSL has had, and the socket still holds */
    int untold_cause;  /* the socket's error, which came behind the contents of the latest call */

    struct output *output;
    unsigned char *backlog; /* what the socket has not taken; or NULL */
    size_t backlog_size, backlog_sent;
    unsigned records; /* under this traffic key */
};

/* ---- From the socket ---- */

static void discard(struct lp_tls *tls, size_t kept)
{
    if (tls->to_discard > kept) {
        recv(tls->fd, NULL, tls->to_discard - kept, MSG_TRUNC);
        tls->to_discard = kept;
    }
}

/* What it looks at in vain is copied again by the next call, so it looks little ahead. */
static void refill(struct lp_tls *tls, size_t least)
{
    struct input *input = tls->input;
    discard(tls, 0);
    size_t room = LP_MIN(LP_MAX(least, input->wanted) + SLACK_BYTES, sizeof input->bytes);
    ssize_t got = recv(tls->fd, input->bytes, room, MSG_PEEK);
    input->used = 0;
    input->size = got > 0 ? (size_t)got : 0;
    input->is_dry = input->size < room;
    if (got <= 0)
        input->cause = got < 0 ? errno : 0;
}

/* OpenSSL never learns of the socket's end, to which its versions react differently. */
static int on_read(struct lp_bio *bio, char *data, int room)
{
    enum { RETRY = LP_BIO_FLAGS_READ | LP_BIO_FLAGS_SHOULD_RETRY };
    struct lp_tls *tls = lp_openssl.BIO_get_data(bio);
    struct input *input = tls->input;
    if (input && input->used == input->size && !input->is_dry)
        refill(tls, (size_t)room);
    if (!input || input->used == input->size) {
        lp_openssl.BIO_set_flags(bio, RETRY);
        if (input)
            input->is_starved = true;
        return -1;
    }
    lp_openssl.BIO_clear_flags(bio, RETRY);
    size_t bytes = LP_MIN((size_t)room, input->size - input->used);
    memcpy(data, input->bytes + input->used, bytes);
    input->used += bytes;
    tls->to_discard += bytes;
    return (int)bytes;
}

static void begin_input(struct lp_tls *tls, struct input *input, size_t wanted)
{
    memset(input, 0, offsetof(struct input, bytes));
    input->wanted = wanted;
    input->cause = EAGAIN;
    tls->input = input;
}

static void end_input(struct lp_tls *tls)
{
    discard(tls, tls->failure == EBADMSG || lp_openssl.SSL_pending(tls->ssl) > 0);
    tls->input = NULL;
}

/* ---- To the socket ---- */

static int on_write(struct lp_bio *bio, const char *data, int bytes)
{
    struct output *output = ((struct lp_tls *)lp_openssl.BIO_get_data(bio))->output;
    if (!output) /* the alert for a corrupt record */
        return bytes;
    if ((size_t)bytes > sizeof output->bytes - output->size)
        return -1;
    memcpy(output->bytes + output->size, data, (size_t)bytes);
    output->size += (size_t)bytes;
    return bytes;
}

static long on_control(struct lp_bio *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == LP_BIO_CTRL_FLUSH;
}

static void begin_output(struct lp_tls *tls, struct output *output)
{
    output->size = 0;
    tls->output = output;
}

/* This and the next return 0 once the socket has all, EAGAIN, or its error. */
static int end_output(struct lp_tls *tls)
{
    const struct output *output = tls->output;
    tls->output = NULL;
    ssize_t result = output->size ? send(tls->fd, output->bytes, output->size, MSG_NOSIGNAL) : 0;
    if (result < 0 && errno != EAGAIN)
        return errno;
    size_t sent = result > 0 ? (size_t)result : 0;
    if (sent == output->size)
        return 0;
    tls->backlog_size = output->size - sent;
    tls->backlog_sent = 0;
    tls->backlog = malloc(tls->backlog_size);
    if (!tls->backlog)
        return tls->failure = ENOMEM;
    memcpy(tls->backlog, output->bytes + sent, tls->backlog_size);
    return EAGAIN;
}

static int send_backlog(struct lp_tls *tls)
{
    ssize_t sent = send(tls->fd, tls->backlog + tls->backlog_sent,
                        tls->backlog_size - tls->backlog_sent, MSG_NOSIGNAL);
    if (sent < 0)
        return errno;
    tls->backlog_sent += (size_t)sent;
    if (tls->backlog_sent < tls->backlog_size)
        return EAGAIN;
    free(tls->backlog);
    tls->backlog = NULL;
    return 0;
}

/* ---- What all sessions share ---- */

static struct lp_ssl_context *context;
static struct lp_bio_method *socket_method;
static struct lp_error context_error;

static unsigned give_psk(const struct lp_tls *tls, unsigned char *psk, unsigned room)
{
    if (room < sizeof tls->psk)
        return 0;
    memcpy(psk, tls->psk, sizeof tls->psk);
    return sizeof tls->psk;
}

static struct lp_tls *session_of(const struct lp_ssl *ssl)
{
    return lp_openssl.BIO_get_data(lp_openssl.SSL_get_rbio(ssl));
}

static unsigned on_client_psk(struct lp_ssl *ssl, const char *hint, char *name, unsigned name_room,
                              unsigned char *psk, unsigned room)
{
    (void)hint;
    snprintf(name, name_room, "%s", identity);
    return give_psk(session_of(ssl), psk, room);
}

static unsigned on_server_psk(struct lp_ssl *ssl, const char *name, unsigned char *psk,
                              unsigned room)
{
    struct lp_tls *tls = session_of(ssl);
    tls->was_offered_key = name && strcmp(name, identity) == 0;
    return tls->was_offered_key ? give_psk(tls, psk, room) : 0;
}

static bool make_context(void)
{
    const struct lp_openssl *ssl = &lp_openssl;
    socket_method = ssl->BIO_meth_new(LP_BIO_TYPE_SOURCE_SINK, "lpcoll");
    context = ssl->SSL_CTX_new(ssl->TLS_method());
    if (!socket_method || !context)
        return false;
    ssl->BIO_meth_set_read(socket_method, on_read);
    ssl->BIO_meth_set_write(socket_method, on_write);
    ssl->BIO_meth_set_ctrl(socket_method, on_control);
    ssl->SSL_CTX_set_psk_client_callback(context, on_client_psk);
    ssl->SSL_CTX_set_psk_server_callback(context, on_server_psk);
    /* Whatever openssl.cnf says, a key that leaks later must not open a recording. */
    ssl->SSL_CTX_clear_options(context, LP_SSL_OP_ALLOW_NO_DHE_KEX);
    ssl->SSL_CTX_ctrl(context, LP_SSL_CTRL_SET_SESS_CACHE_MODE, LP_SSL_SESS_CACHE_OFF, NULL);
    ssl->SSL_CTX_ctrl(context, LP_SSL_CTRL_MODE, LP_SSL_MODE_RELEASE_BUFFERS, NULL);
    return ssl->SSL_CTX_ctrl(context, LP_SSL_CTRL_SET_MIN_PROTO_VERSION, LP_TLS1_3_VERSION, NULL) &&
           ssl->SSL_CTX_ctrl(context, LP_SSL_CTRL_SET_MAX_PROTO_VERSION, LP_TLS1_3_VERSION, NULL) &&
           ssl->SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") &&
           ssl->SSL_CTX_set_num_tickets(context, 0);
}

static void make_context_and_remember(void)
{
    if (!make_context()) {
        lp_openssl_fail("set up TLS 1.3");
        context_error = *lp_error_last();
    }
}

static lpcoll_result load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    LP_TRY(lp_openssl_load());
    pthread_once(&once, make_context_and_remember);
    return context_error.code == LPCOLL_SUCCESS ? LPCOLL_SUCCESS : lp_error_raise(&context_error);
}

lpcoll_result lp_tls_prepare(const char *text, struct lp_key *key)
{
    LP_TRY(lp_key_derive(text, key));
    return key->is_set ? load() : LPCOLL_SUCCESS;
}

void lp_tls_describe(FILE *report)
{
    fprintf(report, "[encryption]\n%s\n",
            load() == LPCOLL_SUCCESS ? lp_openssl.OpenSSL_version(0) : lpcoll_last_error());
}

/* ---- The handshake ---- */

static void destroy(struct lp_fd_attachment *attachment)
{
    struct lp_tls *tls = (struct lp_tls *)attachment;
    lp_openssl.SSL_free(tls->ssl);
    free(tls->backlog);
    explicit_bzero(tls->psk, sizeof tls->psk);
    free(tls);
}

int lp_tls_begin(int fd, const struct lp_key *key, enum lp_tls_role role)
{
    if (!key->is_set)
        return 0;
    struct lp_tls *tls = malloc(sizeof *tls);
    if (!tls)
        return ENOMEM;
    *tls = (struct lp_tls){{destroy}, fd, .ssl = lp_openssl.SSL_new(context)};
    struct lp_bio *bio = tls->ssl ? lp_openssl.BIO_new(socket_method) : NULL;
    if (bio) {
        lp_openssl.BIO_set_data(bio, tls);
        lp_openssl.BIO_set_init(bio, 1);
        lp_openssl.SSL_set_bio(tls->ssl, bio, bio);
    }
    if (!bio || !lp_fd_attach(fd, &tls->attachment)) {
        destroy(&tls->attachment);
        lp_openssl.ERR_clear_error();
        return ENOMEM;
    }
    memcpy(tls->psk, key->psk, sizeof tls->psk);
    if (role == LP_TLS_SERVER) {
        lp_openssl.SSL_set_accept_state(tls->ssl);
        return 0;
    }
    tls->owes_hello = true;
    lp_openssl.SSL_set_connect_state(tls->ssl);
    /* It trusts no authority, so a server that shows a certificate in place of the key fails. */
    lp_openssl.SSL_set_verify(tls->ssl, LP_SSL_VERIFY_PEER, NULL);
    return 0;
}

/* The errors of OpenSSL are the thread's, and its other users expect to find none. */
static int fail(struct lp_tls *tls, int cause)
{
    lp_openssl.ERR_clear_error();
    return tls->failure = cause;
}

/* A server's alert for a wrong key depends on its version. */
static bool has_other_key(const struct lp_tls *tls)
{
    enum { REASON_BITS = 0xfff };
    unsigned long reason = lp_openssl.ERR_peek_last_error() & REASON_BITS;
    return tls->was_offered_key || reason == LP_SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER ||
           reason == LP_SSL_R_TLSV1_ALERT_DECRYPT_ERROR;
}

static int step_handshake(struct lp_tls *tls)
{
    struct input *input = tls->input;
    if (tls->owes_hello) { /* whatever has come, so that a plain server learns of the key */
        tls->owes_hello = false;
        input->is_dry = true;
    } else if (!tls->has_heard) {
        refill(tls, 0);
        if (input->size && input->bytes[0] != HANDSHAKE_RECORD && input->bytes[0] != ALERT_RECORD)
            return ENOMSG;
        if (input->cause != EAGAIN)
            return input->cause ? input->cause : ECONNRESET;
        tls->has_heard = input->size > 0;
    }
    if (lp_openssl.SSL_do_handshake(tls->ssl) == 1) /* "reused" is its word for the use of a PSK */
        return lp_openssl.SSL_session_reused(tls->ssl) ? 0 : fail(tls, EPROTO);
    if (input->is_starved)
        return input->cause ? input->cause : ECONNRESET;
    return fail(tls, has_other_key(tls) ? EKEYREJECTED : EPROTO);
}

/* Not inlined, or its buffers would be on the stack of every send and receive. */
__attribute__((noinline)) static int advance_handshake(struct lp_tls *tls)
{
    int status = tls->backlog ? send_backlog(tls) : 0;
    if (status != 0)
        return status;
    struct input input;
    struct output output;
    begin_input(tls, &input, 0);
    begin_output(tls, &output);
    status = step_handshake(tls);
    end_input(tls);
    int sending = end_output(tls);
    if (status != 0 && status != EAGAIN)
        return status;
    if (sending != 0 || status != 0)
        return sending ? sending : status;
    explicit_bzero(tls->psk, sizeof tls->psk);
    tls->is_established = true;
    return 0;
}

static int status_of(struct lp_tls *tls)
{
    return tls->failure || tls->is_established ? tls->failure : advance_handshake(tls);
}

int lp_tls_handshake(int fd)
{
    struct lp_tls *tls = lp_tls_of(fd);
    return tls ? status_of(tls) : 0;
}

short lp_tls_awaited_event(int fd)
{
    const struct lp_tls *tls = lp_tls_of(fd);
    return tls && tls->backlog ? POLLOUT : POLLIN;
}

bool lp_tls_abandon(int fd)
{
    const struct lp_tls *tls = lp_tls_of(fd);
    return tls && !tls->has_heard && lp_fd_attach(fd, NULL);
}

bool lp_tls_is_offered(int fd)
{
    unsigned char hello[4096];
    ssize_t got = recv(fd, hello, 1, MSG_PEEK);
    if (got == 1 && hello[0] == HANDSHAKE_RECORD)
        got = recv(fd, hello, sizeof hello, MSG_PEEK);
    return got > 1 && memmem(hello, (size_t)got, identity, strlen(identity));
}

/* ---- Contents ---- */

/* A place in a caller's parts. */
struct cursor {
    const struct iovec *part;
    size_t offset;
    size_t left; /* in all parts */
};

static struct cursor cursor_at(const struct iovec *parts, size_t count)
{
    struct cursor cursor = {.part = parts};
    for (size_t i = 0; i < count; i++)
        cursor.left += parts[i].iov_len;
    return cursor;
}

/* The next bytes that lie together. Some must be left. */
static struct iovec next_run(struct cursor *cursor, size_t most)
{
    for (; cursor->offset >= cursor->part->iov_len; cursor->part++)
        cursor->offset -= cursor->part->iov_len;
    return (struct iovec){(char *)cursor->part->iov_base + cursor->offset,
                          LP_MIN(cursor->part->iov_len - cursor->offset, most)};
}

static void skip(struct cursor *cursor, size_t bytes)
{
    cursor->offset += bytes;
    cursor->left -= bytes;
}

static ssize_t fail_with(int cause)
{
    errno = cause;
    return -1;
}

static bool encrypt_record(struct lp_tls *tls, struct cursor *cursor)
{
    char gathered[RECORD_BYTES];
    size_t bytes = LP_MIN(cursor->left, sizeof gathered);
    struct iovec run = next_run(cursor, bytes);
    const void *contents = run.iov_len == bytes ? run.iov_base : gathered;
    for (size_t taken = 0; taken < bytes; taken += run.iov_len) {
        run = next_run(cursor, bytes - taken);
        if (contents == gathered)
            memcpy(gathered + taken, run.iov_base, run.iov_len);
        skip(cursor, run.iov_len);
    }
    if (++tls->records >= lp_tls_records_per_key) {
        tls->records = 0;
        if (!lp_openssl.SSL_key_update(tls->ssl, LP_SSL_KEY_UPDATE_NOT_REQUESTED))
            return false;
    }
    return lp_openssl.SSL_write(tls->ssl, contents, (int)bytes) == (int)bytes;
}

static int send_records(struct lp_tls *tls, struct cursor *cursor)
{
    struct output output;
    begin_output(tls, &output);
    for (int i = 0; i < RECORDS_AT_ONCE && cursor->left > 0; i++) {
        if (!encrypt_record(tls, cursor)) {
            tls->output = NULL;
            return fail(tls, EPROTO);
        }
    }
    return end_output(tls);
}

ssize_t lp_tls_send(struct lp_tls *tls, const struct iovec *parts, size_t count)
{
    int status = status_of(tls);
    if (status != 0)
        return fail_with(status);
    struct cursor cursor = cursor_at(parts, count);
    size_t total = cursor.left;
    if (tls->backlog && total > 0) {
        status = send_backlog(tls);
        skip(&cursor, 1); /* the backlog ends with that byte */
    }
    while (status == 0 && cursor.left > 0)
        status = send_records(tls, &cursor);
    if (status == 0)
        return (ssize_t)total;
    size_t encrypted = total - cursor.left;
    return status == EAGAIN && encrypted > 1 ? (ssize_t)encrypted - 1 : fail_with(status);
}

ssize_t lp_tls_receive(struct lp_tls *tls, const struct iovec *parts, size_t count)
{
    int status = tls->untold_cause ? tls->untold_cause : status_of(tls);
    tls->untold_cause = 0;
    if (status != 0)
        return fail_with(status);
    struct cursor cursor = cursor_at(parts, count);
    size_t total = cursor.left;
    struct input input;
    begin_input(tls, &input, total);
    while (cursor.left > 0 && !input.is_starved && !tls->failure) {
        struct iovec run = next_run(&cursor, RECORD_BYTES);
        int got = lp_openssl.SSL_read(tls->ssl, run.iov_base, (int)run.iov_len);
        if (got > 0)
            skip(&cursor, (size_t)got);
        else if (!input.is_starved)
            fail(tls, EBADMSG);
        input.wanted = cursor.left;
    }
    end_input(tls);
    if (cursor.left < total) {
        tls->untold_cause = input.cause == EAGAIN ? 0 : input.cause;
        return (ssize_t)(total - cursor.left);
    }
    status = tls->failure ? tls->failure : input.cause;
    return status == 0 ? 0 : fail_with(status);
}

bool lp_tls_is_corrupt(int fd)
{
    const struct lp_tls *tls = lp_tls_of(fd);
    return tls && tls->failure == EBADMSG;
}

lpcoll_result lp_tls_fail_corrupt(int rank, int peer)
{
    return lp_fail(LPCOLL_ERROR_PEER, peer,
                   "what rank %d sent to rank %d was changed on its way, and failed the integrity "
                   "check of TLS: the network corrupts data, or someone tampers with it",
                   peer, rank);
}
