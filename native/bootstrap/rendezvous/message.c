#include "bootstrap/rendezvous/message.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/stream.h"

enum { HEADER_BYTES = sizeof(struct lp_rendezvous_header) };
_Static_assert(HEADER_BYTES == 512, "its size may never change");

static const char magic[8] = {'l', 'p', 'c', 'o', 'l', 'l', '\r', '\n'};

/* FNV-1a. */
static uint64_t checksum(const struct lp_rendezvous_header *header)
{
    uint64_t hash = 0xcbf29ce484222325U;
    for (size_t i = offsetof(struct lp_rendezvous_header, sender); i < HEADER_BYTES; i++)
        hash = (hash ^ ((const uint8_t *)header)[i]) * 0x100000001b3U;
    return hash;
}

/* Random, because containers may have the same host name and the same process ids. */
uint64_t lp_rendezvous_identity(void)
{
    static _Thread_local uint64_t identity;
    static _Thread_local unsigned generation;
    if (identity == 0 || generation != lp_fork_generation()) {
        generation = lp_fork_generation();
        if (getrandom(&identity, sizeof identity, 0) != sizeof identity)
            identity = (uint64_t)getpid(); /* the peer info has then failed too, and says why */
    }
    return identity;
}

struct lp_rendezvous_header lp_rendezvous_greeting(enum lp_rendezvous_kind kind, int rank, int size)
{
    struct lp_rendezvous_header header = {.kind = kind, .rank = rank, .size = size};
    char host[72] = "";
    gethostname(host, sizeof host - 1);
    snprintf(header.text, sizeof header.text, "process %d on %s", (int)getpid(), host);
    return header;
}

struct lp_rendezvous_header lp_rendezvous_failure(const struct lp_error *error)
{
    struct lp_rendezvous_header header = {
        .kind = LP_RENDEZVOUS_FAILURE, .rank = error->rank, .result = error->code};
    memcpy(header.text, error->message, strnlen(error->message, sizeof header.text - 1));
    return header;
}

lpcoll_result lp_rendezvous_fail_version(const struct lp_rendezvous_header *greeting, int rank)
{
    return lp_fail(LPCOLL_ERROR_MISMATCH, greeting->rank,
                   "ranks disagree on the version: rank %d has rendezvous protocol %u, rank %d has "
                   "protocol %d of lpcoll %s",
                   greeting->rank, greeting->version, rank, LP_RENDEZVOUS_VERSION,
                   lpcoll_version());
}

lpcoll_result lp_rendezvous_fail_key(const char *difference)
{
    return lp_fail(LPCOLL_ERROR_MISMATCH, 0,
                   "ranks disagree on the key: %s; give all ranks the same key= or LPCOLL_KEY",
                   difference);
}

/* ---- Sending ---- */

void lp_rendezvous_post(struct lp_rendezvous_writer *writer, struct lp_rendezvous_header header,
                        struct lp_bytes body)
{
    memcpy(header.magic, magic, sizeof magic);
    header.sender = lp_rendezvous_identity();
    header.version = LP_RENDEZVOUS_VERSION;
    header.body_bytes = (uint32_t)body.size;
    header.checksum = checksum(&header);
    *writer = (struct lp_rendezvous_writer){header, body.data, HEADER_BYTES + body.size};
}

int lp_rendezvous_flush(int fd, struct lp_rendezvous_writer *writer)
{
    size_t body_bytes = writer->header.body_bytes;
    while (writer->unsent > 0) {
        bool is_in_header = writer->unsent > body_bytes;
        size_t bytes = is_in_header ? writer->unsent - body_bytes : writer->unsent;
        const char *end =
            is_in_header ? (const char *)(&writer->header + 1) : writer->body + body_bytes;
        struct iovec parts[] = {{(char *)end - bytes, bytes}, {(char *)writer->body, body_bytes}};
        ssize_t sent = lp_stream_send_parts(fd, parts, is_in_header ? 2 : 1);
        if (sent < 0)
            return errno;
        writer->unsent -= (size_t)sent;
    }
    return 0;
}

void lp_rendezvous_send_bare(int fd, enum lp_rendezvous_kind kind)
{
    struct lp_rendezvous_writer writer;
    lp_rendezvous_post(&writer, (struct lp_rendezvous_header){.kind = kind}, (struct lp_bytes){0});
    lp_rendezvous_flush(fd, &writer);
}

/* ---- Receiving ---- */

static int fill(int fd, char *start, size_t bytes, size_t *received)
{
    for (size_t filled = 0; filled < bytes;) {
        ssize_t got = lp_stream_receive(fd, start + filled, bytes - filled);
        if (got <= 0)
            return got == 0 ? ECONNRESET : errno;
        filled += (size_t)got;
        *received += (size_t)got;
    }
    return 0;
}

/* It ends up in errors and logs. */
static void make_printable(char *text, size_t bytes)
{
    text[bytes - 1] = '\0';
    for (; *text; text++) {
        if (*text < ' ' || *text > '~')
            *text = '?';
    }
}

static int receive_header(int fd, struct lp_rendezvous_reader *reader, size_t most_body_bytes)
{
    struct lp_rendezvous_header *header = &reader->header;
    int status = fill(fd, (char *)header + reader->received, HEADER_BYTES - reader->received,
                      &reader->received);
    if (memcmp(header->magic, magic, LP_MIN(reader->received, sizeof magic)) != 0)
        return EPROTO;
    if (status != 0)
        return status;
    if (header->checksum != checksum(header))
        return EPROTO;
    if (header->version != LP_RENDEZVOUS_VERSION)
        header->body_bytes = 0;
    if (header->body_bytes > most_body_bytes)
        return EPROTO;
    make_printable(header->text, sizeof header->text);
    free(reader->body);
    reader->body = lp_allocate(header->body_bytes, 1);
    return reader->body ? 0 : ENOMEM;
}

int lp_rendezvous_receive(int fd, struct lp_rendezvous_reader *reader, size_t most_body_bytes)
{
    int status = reader->received < HEADER_BYTES ? receive_header(fd, reader, most_body_bytes) : 0;
    if (status != 0)
        return status;
    size_t filled = reader->received - HEADER_BYTES;
    status = fill(fd, reader->body + filled, reader->header.body_bytes - filled, &reader->received);
    if (status == 0)
        reader->received = 0;
    return status;
}
