"""The `flipserve plan` command. The flags that it does not know are launch_server's."""

import json
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from math import inf
from typing import TypeVar

from launcher.config.arguments import bind_keys
from launcher.config.parser import Parser, parse_config, positive
from launcher.config.server_config import ServerConfig
from launcher.job.planner.cluster import (
    CARDS,
    ETHERNET,
    HOST_RATE,
    PCIE,
    ClusterSpec,
    DeviceSpec,
    LinkSpec,
    shared_memory,
)
from launcher.job.planner.predict import Workload
from launcher.tools.plan.answer import PlanQuery, answer
from launcher.tools.plan.text import render
from runtime.errors import BootError

_T = TypeVar("_T")

_PROGRAM = "flipserve plan"
_GBIT, _MICROSECOND = 1e9 / 8, 1e-6
_MAX_DEVICES = 256
_DEVICE_FLAGS = {
    "memory_gib": 1 << 30,
    "bandwidth_gbs": 1e9,
    "tflops": 1e12,
}  # as DeviceSpec's fields
_positive = positive(float, bound=1e9)  # so that no prediction overflows


def main(arguments: Sequence[str]) -> int:
    query = parse_query(arguments)
    found = answer(query)
    print(json.dumps(found, indent=2) if query.json else render(found))
    return 0


def parse_query(arguments: Sequence[str]) -> PlanQuery:
    values, rest = _parser().parse_known_args(bind_keys(arguments))
    config = parse_config(rest, _PROGRAM)
    lengths = {"prompt": values.prompt_tokens, "output": values.output_tokens}
    given = {name: length for name, length in lengths.items() if length}
    workload = Workload(**given, streams=values.streams, cached=values.cached_tokens)
    if workload.streams > config.running_limit:
        raise BootError(
            f"--streams {workload.streams} is more than --max-running-requests "
            f"{config.running_limit}; raise that too"
        )
    defaulted = frozenset(lengths.keys() - given.keys())
    return PlanQuery(config, _cluster(values, config), workload, defaulted, values.json)


def _parser() -> Parser:
    parser = Parser(
        _PROGRAM,
        usage="%(prog)s --model MODEL (--card NAME | --memory-gib N ...) [flags]",
        description="Predict memory and speed without a model's weights. MODEL is a folder, a "
        "config file or a hub name. Every flag of launch_server applies, such as --pp, --tp, "
        "--decode-pp and --device cpu. With --devices and no layout, the best one is chosen.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    def group(title: str, *flags: tuple[str, Callable[[str], object], object, str]) -> None:
        section = parser.add_argument_group(title)
        for name, kind, default, text in flags:
            suffix = "" if default is None else f" (default: {default:g})"
            metavar = "NAME" if name == "--card" else "N"
            section.add_argument(
                name, type=kind, default=default, metavar=metavar, help=text + suffix
            )

    group(
        "devices; a comma list gives each rank its own",
        ("--devices", _count, None, "one for each rank; by default --pp times --tp"),
        ("--devices-per-node", _count, None, "by default all are in one node"),
        ("--card", _each(_card), None, f"sets the next three: {', '.join(CARDS)}"),
        ("--memory-gib", _each(_positive), None, "of a GPU, or a rank's share of its host's"),
        ("--bandwidth-gbs", _each(_positive), None, "GB/s at which a device reads its memory"),
        ("--tflops", _each(_positive), None, "of dense 16-bit products; on a CPU, as measured"),
        ("--cores", _count, None, "of each rank on a CPU; by default one"),
        ("--total-bandwidth-gbs", _positive, None, "of all devices, if they share their memory"),
        ("--host-memory-gib", _positive, None, "free on each node of GPUs; by default enough"),
    )
    group(
        "links",
        ("--link-gbit", _positive, None, "within a node; by default PCIe 4, or shared memory"),
        ("--link-latency-us", _positive, None, "of one message within a node"),
        ("--network-gbit", _positive, ETHERNET.rate / _GBIT, "of each node"),
        ("--network-latency-us", _positive, ETHERNET.latency / _MICROSECOND, "between nodes"),
        ("--network-burst-kb", _positive, None, "that a traffic shaper lets through at once"),
        ("--host-gbs", _positive, HOST_RATE / 1e9, "GB/s from host memory to each GPU"),
    )
    group(
        "workload",
        ("--prompt-tokens", _count, None, _fitted("prefill", Workload.prompt)),
        ("--output-tokens", _count, None, _fitted("decode", Workload.output)),
        ("--cached-tokens", _whole, Workload.cached, "before the prompt, from earlier turns"),
        ("--streams", _count, Workload.streams, "requests that arrive together"),
    )
    return parser


def _fitted(verb: str, default: int) -> str:
    return f"to {verb} for each request (default: {default}, or what fits the context)"


def _cluster(values: Namespace, config: ServerConfig) -> ClusterSpec:
    gpu = config.device != "cpu"
    if values.card and not gpu:
        raise BootError("--card describes a GPU; leave it out, or --device cpu")
    if values.host_memory_gib and not gpu:
        raise BootError("--host-memory-gib is for the hosts of GPUs; on a CPU give --memory-gib")
    if values.cores and gpu:
        raise BootError("--cores describes a CPU; leave it out, or add --device cpu")
    devices = _devices(values, config)
    per_node = values.devices_per_node or -(-len(devices) // config.nnodes)
    total = values.total_bandwidth_gbs * 1e9 if values.total_bandwidth_gbs else inf
    usual = PCIE if gpu else shared_memory(min(total / len(devices), devices[0].bandwidth))
    link = LinkSpec(
        values.link_gbit * _GBIT if values.link_gbit else usual.rate,
        values.link_latency_us * _MICROSECOND if values.link_latency_us else usual.latency,
    )
    network = LinkSpec(
        values.network_gbit * _GBIT,
        values.network_latency_us * _MICROSECOND,
        (values.network_burst_kb or 0) * 1e3,
    )
    host = int(values.host_memory_gib * 2**30) if values.host_memory_gib else None
    host_rate, cores = values.host_gbs * 1e9, values.cores or 1
    return ClusterSpec(devices, per_node, gpu, link, network, total, host_rate, host, cores)


def _devices(values: Namespace, config: ServerConfig) -> tuple[DeviceSpec, ...]:
    lists = {name: given for name in ("card", *_DEVICE_FLAGS) if (given := vars(values)[name])}
    count = values.devices or max([config.ranks, *map(len, lists.values())])
    if count > _MAX_DEVICES:
        raise BootError(f"{count} devices are too many to plan for; give at most {_MAX_DEVICES}")
    if config.ranks not in (1, count):
        raise BootError(
            f"--pp {config.pp} --tp {config.tp} is {config.ranks} ranks but there are {count} "
            "devices; make them equal, or leave out --pp and --tp to have them chosen"
        )
    for name, given in lists.items():
        if len(given) not in (1, count):
            raise BootError(
                f"--{name.replace('_', '-')} lists {len(given)} values for {count} devices; "
                "give one for all, or one for each"
            )
    if "card" not in lists and len(lists) < len(_DEVICE_FLAGS):
        cards = "" if config.device == "cpu" else f"--card {'|'.join(CARDS)}, or "
        raise BootError(
            f"the devices are not described; give {cards}all of "
            "--memory-gib, --bandwidth-gbs and --tflops"
        )

    def device(rank: int) -> DeviceSpec:
        own = {name: given[rank % len(given)] for name, given in lists.items()}
        card = own.get("card", DeviceSpec(0, 0, 0))
        usual = card.memory, card.bandwidth, card.flops
        memory, bandwidth, flops = (
            own[name] * unit if name in own else default
            for (name, unit), default in zip(_DEVICE_FLAGS.items(), usual, strict=True)
        )
        return DeviceSpec(int(memory), bandwidth, flops)

    return tuple(map(device, range(count)))


def _each(convert: Callable[[str], _T]) -> Callable[[str], tuple[_T, ...]]:
    return lambda text: tuple(map(convert, text.split(",")))


def _card(name: str) -> DeviceSpec:
    if name not in CARDS:
        raise ArgumentTypeError(f"{name!r} is not one of {', '.join(CARDS)}")
    return CARDS[name]


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _count(text: str) -> int:
    if not (value := _whole(text)):
        raise ArgumentTypeError("it must be at least 1")
    return value
