"""The `train` and `eval` sections of a config."""

from dataclasses import dataclass

from t5x_lite.config.keys import key
from t5x_lite.errors import InputError
from t5x_lite.parallel.mesh import divisors
from t5x_lite.wording import counted


@dataclass(frozen=True)
class TrainSettings:
    steps: int = key(1000, "Length of the run. A resume may raise it.", ge=1)
    tokens: int | None = key(
        None, "Length in input tokens. It replaces `steps`, until a later layer sets that.", ge=1
    )
    epochs: float | None = key(
        None, "Length in passes over the data, with an evaluation after each. It too replaces `steps`.", gt=0
    )
    batch_size: int = key(32, "Sequences in a step, over all devices and microbatches.", ge=1)
    microbatches: int = key(
        1, "Pieces that a batch runs in, one after another, to save memory.", execution=True, ge=1
    )
    log_every: int = key(10, "Steps between rows of metrics.", execution=True, ge=1)
    max_hours: float | None = key(None, "Save and stop after this long.", execution=True, gt=0)
    max_skipped_steps: int = key(
        20,
        "A step whose gradient is not finite is skipped. This many in a row stop the run.",
        execution=True,
        ge=1,
    )
    loader_workers: int = key(1, "Processes that build batches. With 1, a thread does.", execution=True, ge=1)
    deterministic: bool = key(False, "Bit-identical results on a GPU, at some cost in speed.", execution=True)
    xla_flags: dict[str, bool | int | float | str] | None = key(
        None,
        "Compiler options for the step. One that XLA_FLAGS or LIBTPU_INIT_ARGS sets wins.",
        execution=True,
    )
    profile_steps: tuple[int, int] | None = key(
        None, "First and last step of a profiler trace, written beside TensorBoard's files.", execution=True
    )
    wandb: str | None = key(
        None, "Also log to this Weights & Biases project: `PROJECT` or `TEAM/PROJECT`.", execution=True
    )

    def __post_init__(self) -> None:
        if self.batch_size % self.microbatches:
            raise InputError(
                f"train.microbatches={self.microbatches} does not divide train.batch_size={self.batch_size}. "
                f"Use one of: {', '.join(map(str, divisors(self.batch_size)))}."
            )
        if self.profile_steps and not 1 <= self.profile_steps[0] <= self.profile_steps[1]:
            raise InputError("train.profile_steps is a first and a last step, counted from 1, such as 10,12.")

    @property
    def length_key(self) -> str:
        return "train.epochs" if self.epochs else "train.tokens" if self.tokens else "train.steps"

    def check_split(self, ways: int) -> None:
        """Each microbatch must divide evenly among `ways` devices."""
        unit = ways * self.microbatches
        if self.batch_size % unit:
            below = self.batch_size // unit * unit
            nearest = " or ".join(str(size) for size in (below, below + unit) if size)
            fewer = max(count for count in divisors(self.batch_size // self.microbatches) if count < ways)
            pieces = f" and {self.microbatches} microbatches" if self.microbatches > 1 else ""
            raise InputError(
                f"train.batch_size={self.batch_size} cannot be split over {ways} devices (mesh.data × mesh.fsdp)"
                f"{pieces}. Use a multiple of {unit}, such as {nearest}. To keep it, as a resume must, set "
                f"mesh.data and mesh.fsdp to take {counted(fewer, 'device')}."
            )


@dataclass(frozen=True)
class EvalSettings:
    every: int | None = key(
        1000, "Steps between evaluations. The last step always has one.", execution=True, ge=1
    )
    batch_size: int | None = key(
        None, "Sequences at a time, if not a training microbatch.", execution=True, ge=1
    )
    max_examples: int | None = key(
        None, "A cap on the held-out examples of each source.", execution=True, ge=1
    )
    best: str | None = key(
        None,
        "A metric, such as `score` or `loss`. Its best checkpoint is kept, and is what the run opens as.",
        execution=True,
    )
    patience: int | None = key(
        None, "Stop after this many evaluations in a row that do not beat the best.", execution=True, ge=1
    )
    stride: int | None = key(
        None,
        "With it, `evaluate` scores a decoder's perplexity in windows that start this many tokens apart.",
        execution=True,
        ge=1,
    )

    def __post_init__(self) -> None:
        if self.patience and not self.best:
            raise InputError("eval.patience needs a metric to watch, such as --config.eval.best=loss")
