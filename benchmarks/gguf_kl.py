"""Our KL over the top 20 for GGUF files, beside that of llama-server running the same files.

The original generates here, and each candidate scores those tokens. Serve each file with
`llama-server -ub 16`, since batches this small bypass BLAS, which rounds no activations. Then:

    python -m benchmarks.gguf_kl --served Q8_0.gguf URL --served Q4_K_M.gguf URL \\
        -- device=cpu prompts.limit=16 generation.max_new_tokens=64 generation.batch_size=16
"""

from pathlib import Path

import pandas as pd

from benchmarks.common import markdown, parser, save
from benchmarks.served_kl import TOP, likeliest, mean_kl, open_with


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument("--served", nargs=2, action="append", required=True, metavar=("FILE", "URL"))
    arguments.add_argument("overrides", nargs="*", help="for every run, such as device=cpu")
    options = arguments.parse_args()
    sequences, tops = likeliest(open_with(options))
    rows = []
    for file, url in options.served:
        candidates = {
            "gates, weights only": [f"policy.checkpoint={file}", "policy.activations=bf16"],
            "gates": [f"policy.checkpoint={file}"],
            "llama-server": [f"policy.server.url={url}", f"policy.server.top_k={TOP}"],
        }
        kl = {name: mean_kl(open_with(options, *each), sequences, tops) for name, each in candidates.items()}
        rows.append({"file": Path(file).name, **kl})
    text = markdown(pd.DataFrame(rows).round(5))
    print(f"Mean KL over the top {TOP}, in {sum(map(len, sequences))} steps\n{text}")
    save(text, Path(options.out, "gguf_kl.md"))


if __name__ == "__main__":
    main()
