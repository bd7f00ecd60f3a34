"""Held-out loss, for each source and over all."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax

from t5x_lite.data.corpus import Corpus
from t5x_lite.models.weights import Arrays
from t5x_lite.objectives.example import Example, Shapes
from t5x_lite.parallel import hosts
from t5x_lite.parallel.mesh import batch_ways
from t5x_lite.parallel.watchdog import note_progress
from t5x_lite.training.feed.batches import HeldOutBatches, HostBatch
from t5x_lite.training.memory import check_step_fits
from t5x_lite.training.program import Program

Sums = dict[str, float]


class Evaluator(ABC):
    reads_outputs = True  # each row's, beside the sums of the losses

    def __init__(self, program: Program, shapes: Shapes, examples: Mapping[str, int]) -> None:
        experiment, ways = program.experiment, batch_ways(program.mesh)
        self.program, self.shapes, self.examples = program, shapes, examples
        self.terms = experiment.objective.unwrapped().terms()
        wanted = experiment.eval.batch_size or experiment.train.batch_size // experiment.train.microbatches
        self.batch_size = math.ceil(max(wanted, 1) / ways) * ways

    @abstractmethod
    def __call__(self, weights: Arrays, *, trial: bool = False) -> dict[str, float]:
        """Empty if nothing is held out. A mixture's sources also get keys of their own, like `loss/books`.

        A `trial` looks at little of the data, to learn the metrics' names.
        """

    @functools.cached_property
    def step(self) -> jax.stages.Compiled:
        lowered = self.program.lower_eval_step(self.shapes, self.batch_size, with_outputs=self.reads_outputs)
        compiled = lowered.compile()
        check_step_fits(compiled, self.program.mesh, f"Set eval.batch_size below {self.batch_size:,}")
        return compiled

    def run(
        self, weights: Arrays, batches: Callable[[int, Sequence[int]], Iterable[HostBatch]]
    ) -> tuple[Sums, list[Example]]:
        """The sums over all hosts, and each row's outputs. `batches` takes their size, and this host's rows."""
        own = self.program.host_rows(self.batch_size)
        sums: Sums = defaultdict(float, bytes=0.0)
        results: list[Arrays] = []
        for batch in batches(self.batch_size, own.rows.tolist()):
            results.append(self.step(weights, own.place(batch)))
            # Stay one batch ahead of the devices, and no more.
            results[-2:-1] = jax.device_get(results[-2:-1])
            note_progress()
            for term in self.terms:
                sums[f"{term}_weights"] += float(batch[f"{term}_weights"][own.counted].sum())
            if "token" in self.terms:
                sizes = self.program.setup.vocabulary.byte_lengths[batch["targets"]]
                sums["bytes"] += float((sizes * batch["token_weights"])[own.counted].sum())
        fetched, shares = jax.device_get(results), hosts.gather(sums)
        totals = {name: math.fsum(share[name] for share in shares) for name in sums}
        outputs = [
            {term: result[f"{term}_outputs"][row] for term in self.terms if f"{term}_outputs" in result}
            for result in fetched
            for row in range(self.batch_size)
        ]
        return totals | {term: math.fsum(result[term] for result in fetched) for term in self.terms}, outputs

    def losses(self, by_source: Mapping[str, Sums]) -> dict[str, float]:
        if not by_source:
            return {}
        names = next(iter(by_source.values()))
        metrics = self._means({name: sum(sums[name] for sums in by_source.values()) for name in names})
        for source, sums in by_source.items() if len(by_source) > 1 else ():
            metrics |= {f"{name}/{source}": value for name, value in self._means(sums).items()}
        return metrics

    def _means(self, sums: Sums) -> dict[str, float]:
        means = {term: sums[term] / (sums[f"{term}_weights"] or 1) for term in self.terms}
        metrics = {
            "examples": sums["examples"],
            "loss": sum(self.terms[term] * means[term] for term in means),
        }
        if len(means) > 1:
            metrics |= {f"{term}_loss": mean for term, mean in means.items()}
        if sums["bytes"]:
            metrics["bits_per_byte"] = sums["token"] / math.log(2) / sums["bytes"]
        return metrics


class TextEvaluator(Evaluator):
    reads_outputs = False

    def __init__(self, program: Program, corpus: Corpus) -> None:
        self.corpus = corpus
        objective, most = program.experiment.objective.unwrapped(), program.experiment.eval.max_examples
        self.held_out = HeldOutBatches(objective, program.setup, corpus, most)
        super().__init__(program, self.held_out.shapes, self.held_out.examples)

    def __call__(self, weights: Arrays, *, trial: bool = False) -> dict[str, float]:
        def sums(source: str) -> Sums:
            def batches(size: int, rows: Sequence[int]) -> Iterable[HostBatch]:
                return itertools.islice(self.held_out.batches(source, size, rows), 1 if trial else None)

            return self.run(weights, batches)[0] | {"examples": self.examples[source]}

        return self.losses({source: sums(source) for source in self.examples})
