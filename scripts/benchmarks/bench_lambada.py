"""Scores gpt2 on LAMBADA through `jaxlm evaluate --tasks`, beside the figures that lm-eval publishes.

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
    task = {
        "task": "lambada",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(flags.parse_args().file.absolute())}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{context}}",
        "doc_to_target": "{{' ' + continuation}}",
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lambada.yaml").write_text(json.dumps(task))  # JSON is YAML
        command = ["-m", "jaxlm.evaluate", "--model=gpt2", "--tasks=lambada", f"--include_path={folder}", "--json"]
        done = benchmarking.run_python(command)
    found = json.loads(next(line for line in done.output.splitlines() if line.startswith("{")))["lambada"]
    for metric, published in PUBLISHED.items():
        print(f"{metric}: {found[metric]:.4f}, published {published}")
    print(f"It took {done.seconds:.0f} s.")
    benchmarking.check(abs(found["acc"] - PUBLISHED["acc"]) < 0.002, "the accuracy differs")


if __name__ == "__main__":
    main()
