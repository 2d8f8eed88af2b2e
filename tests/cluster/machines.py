"""Machines made of namespaces: each has its own network, host name and working directory, and all share one switch.

The switch is in a private namespace too, so nothing reaches, or is left on, the machine that runs the tests.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

from jobs import FIRSTFAULT, need, wait_until

SWITCH = "10.77.0.254"
NAMES = ("node-a", "node-b", "node-c")


class Machine:
    """It lasts as long as a process that reads its stdin."""

    def __init__(self, jobs, name, address, hosts, inside=()):
        self.jobs, self.name, self.address = jobs, name, address
        self.folder = jobs.folder / name
        self.folder.mkdir()
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
        script = f"hostname {name}; mount --bind {self.folder}/hosts /etc/hosts; ip link set lo up; echo up; exec cat"
        command = [*inside, "unshare", "--net", "--mount", "--uts", "sh", "-ec", script]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid
        self.enter = ["nsenter", "--target", str(self.pid), "--net", "--mount", "--uts", f"--wd={self.folder}"]
        # We kill by this number. The kernel gives it to the next new namespace unless something holds this one.
        self._namespace = os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY)
        self._network = os.readlink(f"/proc/self/fd/{self._namespace}")
        assert self._network != os.readlink("/proc/self/ns/net")

    def shell(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)

    def spawn(self, *command, env=None):
        return self.jobs.spawn([*self.enter, *command], {"GLOO_SOCKET_IFNAME": "eth0"} | (env or {}))

    def start(self, *arguments, env=None, through=()):
        return self.spawn(*through, *FIRSTFAULT, *arguments, env=env)

    def verdict(self, *paths):
        explained = self.start("explain", "--format", "json", *paths).wait()
        assert explained.code == 0, explained.err
        return json.loads(explained.out)

    def processes(self):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/net") == self._network and int(process.name) != self.pid:
                    found.append(int(process.name))
        return found

    def send(self, number, pids=None):
        for pid in self.processes() if pids is None else pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def supervisors(self):
        return [pid for pid in self.processes() if _name(pid) == "ff-supervisor"]

    def kill(self):
        """All its processes at once, as when a container is removed."""
        self.send(signal.SIGKILL, self.supervisors())  # first, so that they have no time to report
        wait_until(lambda: self.send(signal.SIGKILL) or not self.processes(), f"{self.name} to be empty")

    def cut_off(self, rule="drop"):
        """By default packets are dropped without a word, as by a broken switch."""
        self.shell(
            "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
            " add chain inet cut out { type filter hook output priority 0; };"
            f" add rule inet cut in iifname eth0 {rule}; add rule inet cut out oifname eth0 {rule}'"
        )

    def reconnect(self):
        self.shell("nft delete table inet cut")

    def close(self):
        self.kill()
        self._holder.communicate()
        os.close(self._namespace)
        self._network = None


class Network:
    """Like Debian, each machine resolves its own name to 127.0.1.1."""

    def __init__(self, jobs, names=NAMES, domain=""):
        need("unshare", "nsenter", "ip", "nft")
        self.jobs = jobs
        addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}

        def hosts(own):
            known = addresses | {"switch": SWITCH} | ({own: "127.0.1.1"} if own in names and not domain else {})
            return "".join(f"{address} {name}{domain} {name}\n" for name, address in known.items())

        self.switch = Machine(jobs, "switch", SWITCH, hosts("switch"))
        self.switch.shell(f"ip link add eth0 type bridge; ip address add {SWITCH}/24 dev eth0; ip link set eth0 up")
        self.nodes = [Machine(jobs, name, addresses[name], hosts(name), self.switch.enter) for name in names]
        for number, node in enumerate(self.nodes):
            self.switch.shell(
                f"ip link add port{number} type veth peer name eth0 netns {node.pid};"
                f" ip link set port{number} master eth0 up"
            )
            node.shell(f"ip address add {node.address}/24 dev eth0; ip link set eth0 up")

    def script(self, body, framework=None):
        """Its ranks all work in the tests' folder, wherever they run."""
        name = self.jobs.script(body, framework)
        path = self.jobs.folder / name
        path.write_text(path.read_text().replace("def ready():", f"os.chdir({str(path.parent)!r})\ndef ready():", 1))
        return path

    def static(self, node, script, *flags, nodes=3, ranks=1, **options):
        place = ("--nnodes", nodes, "--node-rank", node, "--master-addr", self.nodes[0].name)
        return self.nodes[node].start("run", *place, "--nproc-per-node", ranks, *flags, script, **options)

    def launch(self, body, *flags, framework=None, nodes=3, **options):
        script = self.script(body, framework)
        return [self.static(node, script, *flags, nodes=nodes, **options) for node in range(nodes)]

    def etcd(self):
        need("etcd")
        url = f"http://{SWITCH}:2379"
        flags = ("--listen-client-urls", url, "--advertise-client-urls", url, "--enable-v2", "--data-dir", "etcd")
        self.switch.spawn("etcd", *flags).wait_for_text("serving insecure client requests")
        return f"{SWITCH}:2379"

    def close(self):
        for machine in (*self.nodes, self.switch):
            machine.close()


def _name(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text().strip()
    return ""


def codes(launchers):
    return [launcher.wait().code for launcher in launchers]


def headline(launcher):
    """The first line of the last verdict that it printed in full."""
    printed = re.findall(r"^firstfault: .*(?=(?:\n {12}.*)*\n {12}[\w.-]+, \w+$)", launcher.wait().err, re.M)
    assert printed, launcher.err
    return printed[-1]


def same_headline(launchers):
    lines = set(map(headline, launchers))
    assert len(lines) == 1, lines
    return lines.pop()


def fault(verdict):
    cause = verdict["cause"] or {}
    return cause.get("id"), cause.get("rank"), cause.get("host")
