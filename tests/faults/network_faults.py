"""Faults that a rank on a `Lab.lan` causes in its own network namespace."""

import contextlib
import os
import socket
import subprocess

REJECT = "tcp flags & rst == 0 reject with tcp reset"  # all but the resets that answer


def address_of(host):
    return f"10.77.0.{host + 1}"


def _change_table(table, change):
    chain = f"add chain inet {table} in {{ type filter hook input priority 0; }}"
    subprocess.run(["nft", f"add table inet {table}; {chain}; {change}"], check=True)


def filter_input(rule, interface="eth*", table="faults"):
    _change_table(table, f'add rule inet {table} in iifname "{interface}" {rule}')


def cut(host=None, how="drop", interface="eth*", table="faults"):
    """Stop TCP packets from one host, or from all. Nobody is told of those that are dropped."""
    source = "" if host is None else f"ip saddr {address_of(host)}"
    filter_input(f"{source} meta l4proto tcp {how}", interface, table)


def refuse_connections(how):
    """Let only the connections through that this host makes."""
    filter_input(f"tcp flags & (syn | ack) == syn {how}")


def mend(table="faults"):
    _change_table(table, f"delete table inet {table}")


class Connection:
    """One of this process's TCP connections."""

    def __init__(self, sock):
        self.port = sock.getsockname()[1]
        self.peer_address, self.peer_port = sock.getpeername()[:2]
        self.is_kept_alive = sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        self.idle, self.interval, self.probes, self.limit_ms = (
            sock.getsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"))
            for name in ("KEEPIDLE", "KEEPINTVL", "KEEPCNT", "USER_TIMEOUT")
        )
        self.is_control = self.idle <= 5  # unless `keepalive` is that short too
        self.ports = self.port, self.peer_port

    def reset(self):
        """This end is aborted, and the other gets a reset."""
        ends = ["dst", self.peer_address, f"sport = :{self.port}", f"dport = :{self.peer_port}"]
        subprocess.run(["ss", "-tK", *ends], check=True, capture_output=True)


def connections(host=None):
    found = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # no socket, or not connected
            copy = os.dup(int(fd))
            try:
                sock = socket.socket(fileno=copy)
            except OSError:
                os.close(copy)
                raise
            with sock:
                if sock.family != socket.AF_UNIX:
                    found.append(Connection(sock))
    return [each for each in found if host is None or each.peer_address == address_of(host)]


def reset(host, control):
    """Reset the control link to a host, or all other connections. Return their ports."""
    chosen = [each for each in connections(host) if each.is_control == control]
    assert chosen
    for connection in chosen:
        connection.reset()
    ports = {connection.ports for connection in chosen}
    assert not ports & {connection.ports for connection in connections(host)}, "ss -K does nothing"
    return ports
