"""What 8-bit weights gain on SmolLM2: Flipserve in 16 bits and in int8, and llama.cpp's Q8_0.

The servers stay up and take turns on the same fresh prompts, as in `peers`.
"""

from argparse import Namespace
from contextlib import ExitStack
from statistics import median

from devtools.bench import llama
from devtools.bench.figures import Rates, markdown, ratios, spread
from devtools.bench.loads import LOADS, MODELS, WARM_UP, Load, open_model
from devtools.bench.quiet import wait_for_quiet
from devtools.rigs.server import Server
from launcher.worker.cores import processor_name, usable_cores

PLAIN, INT8, LLAMA = "Flipserve, 16-bit", "Flipserve, int8", "llama.cpp, Q8_0"
_LOADS = "prefill", "decode"


def report(options: Namespace) -> None:
    name, cores = MODELS[0], len(usable_cores())
    model, urls = open_model(name), {}
    with ExitStack() as stack:
        if options.llama_server is None:
            print(llama.HOW_TO_GET_IT, end="\n\n")
        else:
            (file,) = llama.gguf_files(
                name, model, options.gguf, options.converter, ["q8_0"]
            ).values()
            urls[LLAMA] = stack.enter_context(llama.llama_server(options.llama_server, file, cores))
        for peer, flags in (INT8, ["--quantization", "int8"]), (PLAIN, []):
            wait_for_quiet()  # the boot measures its layouts
            urls[peer] = stack.enter_context(Server(model.path, "--pp", "2", *flags)).url
        for url in urls.values():
            WARM_UP.send(url, WARM_UP.prompts())
        by_load = {load: _race(urls, LOADS[load], options.rounds) for load in _LOADS}
    print(f"{cores} cores of {processor_name()}; tokens/s, medians of {options.rounds} round(s)")
    print("", *table(name, by_load), sep="\n")


def _race(urls: dict[str, str], load: Load, rounds: int) -> Rates:
    rates: Rates = {peer: [] for peer in reversed(urls)}
    for turn in range(rounds):
        prompts = load.prompts()
        for peer in reversed(urls) if turn % 2 else urls:
            wait_for_quiet()
            rates[peer].append(load.rate(load.send(urls[peer], prompts)))
    return rates


def table(name: str, by_load: dict[str, Rates]) -> list[str]:
    loads = list(by_load.values())
    rows = {peer: [f"{median(rates[peer]):.1f}" for rates in loads] for peer in loads[0]}
    for peer in loads[0]:
        if peer != INT8:
            rows[f"int8 / {peer}"] = [spread(ratios(r[INT8], r[peer]), ".2f") for r in loads]
    return markdown([name, *by_load], ([title, *cells] for title, cells in rows.items()))
