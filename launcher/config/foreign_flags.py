"""What to tell someone who brings a flag of vLLM's or SGLang's that is not one of ours.

A flag that means exactly what one of ours does is an alias in `ServerConfig` instead.
"""

from collections.abc import Mapping

DTYPES = {"half": "float16", "float": "float32"}

FOREIGN: Mapping[str, str] = {
    "use --mem-fraction-static, which leaves the activations out of its share": (
        "--gpu-memory-utilization"
    ),
    "use --chunked-prefill-size, which counts only prompt tokens": (
        "--max-num-batched-tokens --max-prefill-tokens --long-prefill-token-threshold"
    ),
    "use --chunked-prefill-size -1": "--no-enable-chunked-prefill",
    "use --max-total-tokens": "--num-gpu-blocks-override --kv-cache-memory-bytes",
    "use --max-mamba-cache-size": "--mamba-full-memory-ratio",
    "use --hicache-size, in GB": "--swap-space --hicache-ratio --kv-offloading-size",
    "use --hicache-storage": "--hicache-storage-backend --kv-offloading-backend",
    "use --flip-weights swap, or more ranks": "--cpu-offload-gb",
    "use --kernel-backend": "--attention-backend --sampling-backend",
    "use --max-running-requests, which sizes the graphs, or --disable-cuda-graph": (
        "--cuda-graph-max-bs --cuda-graph-bs --max-seq-len-to-capture"
    ),
    "use --ray-address for Ray; local ranks need no flag": (
        "--distributed-executor-backend --worker-use-ray"
    ),
    "use --dist-init-addr HOST:PORT": "--master-addr --master-port --nccl-port",
    "use --log-level": "--uvicorn-log-level --log-level-http",
    "this is always on, so leave it out": (
        "--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice "
        "--enable-cache-report --enable-prompt-tokens-details --enable-request-id-headers "
        "--enable-reasoning --enable-priority-scheduling --async-scheduling"
    ),
    "requests and periodic figures are not logged, so leave it out and read /metrics": (
        "--disable-log-requests --enable-log-requests --log-requests --disable-log-stats "
        "--decode-log-interval"
    ),
    "a checkpoint's code is never run, so leave it out": "--trust-remote-code",
    "there is one implementation, so leave it out": (
        "--guided-decoding-backend --grammar-backend --enable-torch-compile --compilation-config "
        "--disable-custom-all-reduce --enable-p2p-check"
    ),
    "requests run by their priority and then by age, so leave it out": (
        "--schedule-policy --scheduling-policy --schedule-conservativeness"
    ),
    "send seed with each request": "--seed --random-seed",
    "only safetensors are read, so leave it out": "--load-format",
    "put that tokenizer or revision in a folder with the weights, and give it to --model": (
        "--tokenizer --tokenizer-path --tokenizer-mode --revision"
    ),
    "edit config.json in a copy of the model's folder": (
        "--hf-overrides --json-model-override-args --rope-scaling"
    ),
    "set HF_HUB_CACHE": "--download-dir",
    "set CUDA_VISIBLE_DEVICES": "--base-gpu-id --gpu-id-step",
    "use --allowed-origins, whose pages may send any method and header, but no cookies": (
        "--allowed-methods --allowed-headers --allow-credentials"
    ),
    "put a proxy in front for TLS": "--ssl-keyfile --ssl-certfile --ssl-ca-certs",
    "LoRA is out of scope: merge the adapter into the weights": (
        "--enable-lora --lora-modules --lora-paths --max-loras --max-lora-rank "
        "--max-loras-per-batch"
    ),
    "data parallelism is out of scope: run several servers behind a router": (
        "--dp --dp-size --data-parallel-size --enable-dp-attention"
    ),
    "expert parallelism is out of scope: use --pp and --tp": (
        "--ep --ep-size --expert-parallel-size --enable-expert-parallel"
    ),
    "the same ranks prefill and decode: see --flip-policy": (
        "--disaggregation-mode --kv-transfer-config"
    ),
    "images are out of scope, and a checkpoint's text model is served without a flag": (
        "--limit-mm-per-prompt --enable-multimodal --language-model-only"
    ),
    "only text generation is served": "--task --runner --is-embedding",
}

ADVICE = {flag: advice for advice, flags in FOREIGN.items() for flag in flags.split()}
