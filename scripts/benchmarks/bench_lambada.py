"""Scores a model on LAMBADA through `jaxlm evaluate --tasks`; by default gpt2, beside lm-eval's figures.

The file is the test set in OpenAI's form, as JSONL with the columns `context` and `continuation`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import benchmarking

PUBLISHED = {"acc": 0.3256, "perplexity": 40.06}


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("file", type=Path)
    flags.add_argument("--model", default="gpt2")
    flags.add_argument("--rows", type=int, default=0, help="Only the first so many.")
    args = flags.parse_args()
    task = {
        "task": "lambada",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(args.file.absolute())}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{context}}",
        "doc_to_target": "{{' ' + continuation}}",
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lambada.yaml").write_text(json.dumps(task))  # JSON is YAML
        command = ["-m", "jaxlm.evaluate", f"--model={args.model}", f"--max_rows={args.rows}", "--json"]
        command += ["--tasks=lambada", f"--include_path={folder}"]
        done = benchmarking.run_python(command)
    found = json.loads(next(line for line in done.output.splitlines() if line.startswith("{")))["lambada"]
    print(f"Accuracy {found['acc']:.4f}, perplexity {found['perplexity']:.2f}, in {done.seconds:.0f} s.")
    if args.model == "gpt2" and not args.rows:
        print(f"Published: {PUBLISHED}")
        benchmarking.check(abs(found["acc"] - PUBLISHED["acc"]) < 0.002, "the accuracy differs")


if __name__ == "__main__":
    main()
