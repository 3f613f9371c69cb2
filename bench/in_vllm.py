"""Times decoding and prefill in vLLM. It takes vLLM's own flags, and so also times its own kernels.

python bench/in_vllm.py --model model.gguf --quantization qmill
"""

import statistics
import time

import numpy as np
import vllm
from vllm.utils.argparse_utils import FlexibleArgumentParser

SHORT_PROMPT = 16
LONG_PROMPT = 2048
TOKENS = 128
SEQUENCES = (1, 8, 64)
REPETITIONS = 3


def seconds(llm: vllm.LLM, sequences: int, prompt: int, tokens: int) -> float:
    """The median time to answer `sequences` random prompts at once."""
    ids = np.random.default_rng(0).integers(1000, size=(sequences, prompt)).tolist()
    prompts = [{"prompt_token_ids": row} for row in ids]
    greedy = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    times = []
    for _ in range(1 + REPETITIONS):  # The first warms up.
        start = time.perf_counter()
        results = llm.generate(prompts, greedy, use_tqdm=False)
        times.append(time.perf_counter() - start)
        assert all(len(result.outputs[0].token_ids) == tokens for result in results)
    return statistics.median(times[1:])


def report(llm: vllm.LLM) -> None:
    print("| Test | Tokens a second |\n|---|---|")
    for sequences in SEQUENCES:
        first, last = (seconds(llm, sequences, SHORT_PROMPT, n) for n in (1, 1 + TOKENS))
        print(f"| Decode of {sequences} | {sequences * TOKENS / (last - first):,.0f} |", flush=True)
    print(f"| Prefill of {LONG_PROMPT} | {LONG_PROMPT / seconds(llm, 1, LONG_PROMPT, 1):,.0f} |")


def start(argv: list[str] | None = None) -> vllm.LLM:
    parser = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
    parser.set_defaults(
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        disable_log_stats=True,
        max_model_len=2 * LONG_PROMPT,
        max_num_seqs=max(SEQUENCES),
    )
    return vllm.LLM.from_engine_args(vllm.EngineArgs.from_cli_args(parser.parse_args(argv)))


if __name__ == "__main__":
    report(start())
