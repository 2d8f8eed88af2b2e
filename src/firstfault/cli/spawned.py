"""The side process of `spawn`. It is not a command: `firstfault.spawning` starts it with a socket's descriptor."""

from __future__ import annotations

import os
import socket
import sys

import msgspec

from firstfault.agent.agent import Agent
from firstfault.agent.context import Context
from firstfault.agent.workers.spawned import SpawnedWorkers
from firstfault.check import quick
from firstfault.cli.flags import JobParser
from firstfault.cli.own_flags import add_shared, add_shutdown_timeout, options_from, policy_from
from firstfault.errors import FirstfaultError
from firstfault.process.output.console import open_standard_descriptors
from firstfault.rendezvous.api import RendezvousHandler


def main(channel: socket.socket) -> None:
    parser = JobParser("spawn", usage="", description="", example="")
    add_shared(parser)
    add_shutdown_timeout(parser)
    try:
        args = parser.read([])
        options = options_from(args)
    except FirstfaultError as error:
        channel.sendall(msgspec.json.encode(str(error)) + b"\n")
        return
    open_standard_descriptors()
    context = Context(options, policy_from(args))
    for warning in quick.warnings(options.lang):
        context.notices.warn(warning)
    workers = SpawnedWorkers(context, channel)
    if workers.await_ranks():
        Agent(context, workers, RendezvousHandler()).run()
    else:
        context.recorder.discard_if_empty()
        if context.metrics:
            context.metrics.close(failed=True)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # a monitor's thread may be blocked on a dead file system
