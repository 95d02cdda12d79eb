"""Separate hosts on one machine: network namespaces, joined by a bridge in one more."""

import contextlib
import itertools
import os
import shutil
import subprocess

SWITCH_ADDRESS = "10.77.0.254"

_network_numbers = itertools.count()


def can_make_hosts():
    if not all(map(shutil.which, ("ip", "nft", "unshare"))):
        return False
    return (
        subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0
    )


class Hosts:
    """Host i is at address i + 1 of the network, on eth0. Nothing leads out of their network."""

    def __init__(self, count, network="10.77.0"):
        self.switch = f"ringfold-{os.getpid()}-{next(_network_numbers)}"
        self.names = [f"{self.switch}-{index}" for index in range(count)]
        self.addresses = [f"{network}.{index + 1}" for index in range(count)]
        self._namespaces = dict(zip(self.names, self.addresses, strict=True))
        self._namespaces[self.switch] = SWITCH_ADDRESS

    def __enter__(self):
        try:
            for name in self._namespaces:
                subprocess.run(["ip", "netns", "add", name], check=True)
            self._wire()
            for name, address in self._namespaces.items():
                self._ip(name, f"address add {address}/24 dev eth0")
                self._ip(name, "link set lo up")
                self._ip(name, "link set eth0 up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in self._namespaces:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    def deafen(self, host, *sources):
        """The host silently drops whatever comes from these addresses."""
        chain = f"type filter hook input priority 0; ip saddr {{ {', '.join(sources)} }} drop;"
        self._run(host, "nft", f"table inet cut {{ chain input {{ {chain} }}; }}")

    def take_no_connections(self, host, verdict="drop"):
        """As behind NAT. With the verdict "reject with tcp reset", a dialer is refused at once."""
        rule = f'iifname "eth0" tcp flags & (syn | ack) == syn {verdict};'
        chain = f"type filter hook input priority 0; {rule}"
        self._run(host, "nft", f"table inet nat_like {{ chain input {{ {chain} }}; }}")

    def forward_ports(self, host, to):
        """The host passes every TCP connection on to that address, as a NAT does."""
        self._run(host, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        inward = f"type nat hook prerouting priority 0; meta l4proto tcp dnat to {to};"
        onward = "type nat hook postrouting priority 0; masquerade;"
        self._run(
            host, "nft", f"table ip nat {{ chain a {{ {inward} }}; chain b {{ {onward} }}; }}"
        )

    def start_coordinator(self, cluster, *options, **settings):
        """On the switch, where every host reaches it."""
        listen = f"{SWITCH_ADDRESS}:0"
        return cluster.own_coordinator(*options, listen=listen, namespace=self.switch, **settings)

    def mend(self, host):
        self._run(host, "nft", "flush ruleset")

    @contextlib.contextmanager
    def unplugged(self, host):
        """Its packets vanish both ways, and no kernel is told."""
        self._ip(self.switch, f"link set port{host} nomaster")
        try:
            yield
        finally:
            self._ip(self.switch, f"link set port{host} master eth0")

    def limit(self, rate):
        for host in range(len(self.names)):
            shape = f"tc qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 10ms"
            self._run(host, *shape.split())

    def _run(self, host, *command):
        subprocess.run(["ip", "netns", "exec", self.names[host], *command], check=True)

    def _wire(self):
        """Gives each namespace its eth0."""
        # A bridge would otherwise borrow a port's address, and lose it when that is unplugged.
        self._ip(self.switch, "link add eth0 address 02:00:00:00:00:fe type bridge")
        for index, name in enumerate(self.names):
            self._ip(self.switch, f"link add port{index} type veth peer eth0 netns {name}")
            self._ip(self.switch, f"link set port{index} master eth0 up")

    def _ip(self, name, command):
        subprocess.run(["ip", "-n", name, *command.split()], check=True)
