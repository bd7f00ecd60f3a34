"""Scores a published SQuAD model with `t5x-lite evaluate`, and with Transformers and TorchMetrics.

    python benchmarks/answer_parity.py xquad.en.json --every 8

Transformers' side shares no code with ours: its tokenizer makes the windows, and TorchMetrics, which must be
installed, gives the scores.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

LENGTH, OVERLAP, ANSWER_LENGTH = 384, 128, 30


def ours(model: str, questions: list[dict[str, Any]]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "questions.jsonl"
        file.write_text("".join(json.dumps(question) + "\n" for question in questions))
        keys = {"data.eval": file, "data.length": LENGTH, "objective.overlap": OVERLAP, "eval.batch_size": 2}
        command = [sys.executable, "-m", "t5x_lite", "evaluate", model, "--json"]
        command += [f"--config.{name}={value}" for name, value in keys.items()]
        scores = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return {name: scores[name] for name in ("exact_match", "f1")}


def theirs(model: str, questions: list[dict[str, Any]]) -> dict[str, float]:
    import torch
    from torchmetrics.functional.text import squad
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForQuestionAnswering.from_pretrained(model).eval().requires_grad_(False)
    predicted, gold, windows = [], [], 0
    for each in questions:
        rows = tokenizer(
            each["question"].strip(),
            each["context"],
            truncation="only_second",
            max_length=LENGTH,
            stride=OVERLAP,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        candidates = []
        for row, offsets in enumerate(rows["offset_mapping"]):
            output = network(
                **{name: torch.tensor([rows[name][row]]) for name in tokenizer.model_input_names}
            )
            starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
            context = [place for place, text in enumerate(rows.sequence_ids(row)) if text == 1]
            candidates += [
                (starts[first] + ends[last], offsets[first][0], offsets[last][1])
                for index, first in enumerate(context)
                for last in context[index : index + ANSWER_LENGTH]
            ]
            windows += 1
        _, start, end = max(candidates)
        predicted.append({"id": each["id"], "prediction_text": each["context"][start:end]})
        gold.append({"id": each["id"], "answers": {"text": [answer["text"] for answer in each["answers"]]}})
    print(f"{len(questions)} questions in {windows} windows")
    return {name: float(value) / 100 for name, value in squad(predicted, gold).items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="questions in SQuAD 1's form")
    parser.add_argument("--model", default="distilbert/distilbert-base-cased-distilled-squad")
    parser.add_argument("--every", type=int, default=1, help="take each Nth question")
    options = parser.parse_args()
    questions = [
        question | {"context": paragraph["context"]}
        for article in json.loads(options.file.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ][:: options.every]
    for name, side in (("t5x_lite", ours), ("Transformers", theirs)):
        scores = side(options.model, questions)
        print(f"{name}: exact match {scores['exact_match']:.6f}, F1 {scores['f1']:.6f}", flush=True)


if __name__ == "__main__":
    main()
