/* A long cable for tools/netlab, which cannot count on the kernel having netem.
 *
 *     delay-line MICROSECONDS INTERFACE INTERFACE
 *
 * Makes two TAP interfaces, and goes into the background. What one sends, the other receives so
 * much later, in order. The interfaces may be moved and renamed, and end with the process. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/queue.h>
#include <time.h>
#include <unistd.h>

enum { ENDS = 2, LARGEST_PACKET = 128 << 10, SECOND = 1000000000 };

struct packet {
    STAILQ_ENTRY(packet) next;
    int64_t due;
    int destination;
    size_t size;
    char bytes[];
};

/* All packets wait equally long, so one queue keeps both directions in order. */
STAILQ_HEAD(cable, packet);

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

/* With offloads, TCP's segments pass in unsplit runs of up to 64 KiB, as they do through veth. */
static int make_tap(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    strncpy(request.ifr_name, name, IFNAMSIZ - 1);
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (tap < 0 || ioctl(tap, TUNSETIFF, &request) < 0 ||
        ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6 | TUN_F_TSO_ECN) < 0)
        err(EXIT_FAILURE, "cannot make %s with /dev/net/tun", name);
    return tap;
}

static void take(struct cable *cable, int source, int destination, int64_t delay)
{
    static char buffer[LARGEST_PACKET];
    ssize_t size = read(source, buffer, sizeof buffer);
    if (size < 0 && errno == EAGAIN)
        return;
    struct packet *packet = size < 0 ? NULL : malloc(sizeof *packet + (size_t)size);
    if (!packet)
        err(EXIT_FAILURE, "cannot take a packet");
    *packet = (struct packet){.due = now() + delay, .destination = destination, .size = size};
    memcpy(packet->bytes, buffer, packet->size);
    STAILQ_INSERT_TAIL(cable, packet, next);
}

static void deliver_due(struct cable *cable)
{
    struct packet *packet;
    while ((packet = STAILQ_FIRST(cable)) && packet->due <= now()) {
        /* EIO means that the interface is down. */
        if (write(packet->destination, packet->bytes, packet->size) < 0 && errno != EIO)
            err(EXIT_FAILURE, "cannot deliver a packet");
        STAILQ_REMOVE_HEAD(cable, next);
        free(packet);
    }
}

static void await_work(const struct cable *cable, struct pollfd *ends)
{
    const struct packet *first = STAILQ_FIRST(cable);
    int64_t left = first ? first->due - now() : 0;
    struct timespec timeout = {0};
    if (left > 0)
        timeout = (struct timespec){.tv_sec = left / SECOND, .tv_nsec = left % SECOND};
    if (ppoll(ends, ENDS, first ? &timeout : NULL, NULL) < 0 && errno != EINTR)
        err(EXIT_FAILURE, "cannot wait for packets");
}

int main(int argc, char **argv)
{
    if (argc != 2 + ENDS)
        errx(EXIT_FAILURE, "usage: delay-line MICROSECONDS INTERFACE INTERFACE");
    int64_t delay = (int64_t)(1000 * strtod(argv[1], NULL));
    struct pollfd ends[ENDS];
    for (int i = 0; i < ENDS; i++)
        ends[i] = (struct pollfd){.fd = make_tap(argv[2 + i]), .events = POLLIN};
    if (daemon(1, 1) < 0)
        err(EXIT_FAILURE, "cannot go into the background");
    prctl(PR_SET_TIMERSLACK, 1); /* or each wait may last 50 microseconds more */

    struct cable cable = STAILQ_HEAD_INITIALIZER(cable);
    for (;;) {
        await_work(&cable, ends);
        for (int i = 0; i < ENDS; i++)
            if (ends[i].revents)
                take(&cable, ends[i].fd, ends[1 - i].fd, delay);
        deliver_due(&cable);
    }
}
