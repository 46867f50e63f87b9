"""One stream's TP decode on the 0.8B hybrid: on one host, and across a 1 Gbit link.

Both servers stay up and take turns, so a ratio compares figures taken seconds apart.
"""

from devtools.bench.figures import print_spreads, ratios
from devtools.bench.timing import time_stream
from devtools.model_maker import cached_model
from devtools.rigs.cluster import two_nodes
from devtools.rigs.load import random_prompts
from devtools.rigs.network import two_hosts
from devtools.rigs.server import Server
from launcher.worker.cores import processor_name

RATE = "1gbit"
ROUNDS = 7
TOKENS = 64
# A small pool, because three launchers share this machine's memory.
FLAGS = ("--tp", "2", "--max-total-tokens", "4096", "--max-running-requests", "4")


def report() -> None:
    model = cached_model("hybrid-0.8b")
    with two_hosts(RATE) as hosts:
        if not hosts.isolated:
            print("The link benchmark needs network namespaces: install iproute2 and run as root")
            return
        with (
            two_nodes(model, *FLAGS, hosts=hosts, pin=True) as cluster,
            Server(model, *FLAGS) as single,
        ):
            rates: dict[Server, list[float]] = {single: [], cluster.server: []}
            for server in rates:
                time_stream(server, random_prompts("warm-up", [16])[0], 8)
            for number in range(ROUNDS):
                (prompt,) = random_prompts(number, [16])
                for server in list(rates)[:: -1 if number % 2 else 1]:
                    rates[server].append(time_stream(server, prompt, TOKENS).decode_rate)

    near, far = rates.values()
    print_spreads(
        f"One stream, 0.8B hybrid, --tp 2, on {processor_name()}; {ROUNDS} rounds",
        {
            "decode, one host (tokens/s)": near,
            f"decode, two hosts at {RATE} (tokens/s)": far,
            "two hosts / one host": ratios(far, near),
        },
    )
