/* By ioctl, since /sys may be that of another network namespace. */
#include "bootstrap/interface.h"

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/environment.h"

static uint32_t read_megabits(int fd, struct ifreq request)
{
    struct ethtool_cmd settings = {.cmd = ETHTOOL_GSET};
    request.ifr_data = (void *)&settings;
    if (ioctl(fd, SIOCETHTOOL, &request) != 0)
        return 0;
    uint32_t megabits = (uint32_t)settings.speed_hi << 16 | settings.speed;
    return megabits == (uint32_t)SPEED_UNKNOWN ? 0 : megabits;
}

struct lp_interface lp_interface_describe(const char *name)
{
    struct lp_interface interface = {0};
    struct ifreq request = {0};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && ioctl(fd, SIOCGIFHWADDR, &request) == 0) {
        /* By the link type, since the name may be anything. A tunnel's speed is made up. */
        interface.infiniband = request.ifr_hwaddr.sa_family == ARPHRD_INFINIBAND;
        if (interface.infiniband || request.ifr_hwaddr.sa_family == ARPHRD_ETHER)
            interface.megabits = read_megabits(fd, request);
    }
    if (fd >= 0)
        close(fd);
    const char *stand_in = lp_option_or_environment(NULL, "LPCOLL_IPOIB_INTERFACE");
    if (stand_in)
        interface.infiniband = lp_text_is(stand_in, name);
    return interface;
}
