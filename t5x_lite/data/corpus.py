"""A run's data: its tokenizer, and its sources as stores, each split into training and held-out text."""

import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from t5x_lite.data.hashing import digest_of
from t5x_lite.data.inputs import Inputs
from t5x_lite.data.joined_text import JoinedText
from t5x_lite.data.mixture import Mixture
from t5x_lite.data.settings import DataSettings
from t5x_lite.data.split import Selection, split
from t5x_lite.data.store.prepare import Progress, describe_counts
from t5x_lite.data.store.reader import TokenStore
from t5x_lite.data.stream import STREAM_VERSION, HeldOutWindows, Stream
from t5x_lite.data.tokenizers.base import Tokenizer
from t5x_lite.data.tokenizers.settings import TokenizerSettings
from t5x_lite.data.window import Window, WindowSpec
from t5x_lite.errors import InputError
from t5x_lite.storage.paths import in_bucket

logger = logging.getLogger(__name__)

# Up to about here, repeated text is nearly as good as new text (Muennighoff et al., 2023).
HARMLESS_EPOCHS = 4

_TOKENS_A_READ = 4096


class Corpus:
    """Holds no open file and no tokens, so it is cheap to send to another process."""

    def __init__(
        self,
        data: DataSettings,
        tokenizer: Tokenizer,
        train: dict[str, TokenStore],
        evaluation: dict[str, TokenStore],
    ) -> None:
        self.tokenizer = tokenizer
        # A source of data.eval may share its name with one of data.train.
        self._held_out_prefix = "eval/" if evaluation.keys() & train.keys() else ""
        self.stores = train | {self._held_out_prefix + name: store for name, store in evaluation.items()}
        if evaluation:
            self._train = {name: Selection.whole(store) for name, store in train.items()}
            self._held_out = {name: Selection.whole(store) for name, store in evaluation.items()}
        else:
            sides = {
                name: split(store, data.held_out, data.held_out_max_tokens) for name, store in train.items()
            }
            self._train = {name: kept for name, (kept, _) in sides.items()}
            self._held_out = {name: held for name, (_, held) in sides.items() if held.tokens}
            if data.held_out and (lacking := sorted(train.keys() - self._held_out.keys())):
                logger.warning("Nothing is held out of %s: its documents are all alike.", ", ".join(lacking))
        self.shares = data.shares({name: text.tokens for name, text in self._train.items()})
        self._mixture = Mixture(list(self.shares.values()))
        self.train_tokens = sum(text.tokens for text in self._train.values())
        self.held_out_tokens = sum(text.tokens for text in self._held_out.values())
        self.is_remote = any(in_bucket(store.folder) for store in self.stores.values())
        self.documents = sum(store.documents for store in self.stores.values())
        ranges = [(t.store.fingerprint, t.starts.tolist(), t.stops.tolist()) for t in self._train.values()]
        self.fingerprint = digest_of(STREAM_VERSION, tokenizer.fingerprint, ranges, self._mixture.quotas)

    def stream(self, spec: WindowSpec, seed: int, salt: int = 0) -> Stream:
        """Endless full windows. `salt` tells apart the streams of one run."""
        texts = {name: JoinedText(selection, spec, name) for name, selection in self._train.items()}
        for name, text in texts.items():
            if self.shares[name] and text.size < spec.length:
                where = "data.train" if len(texts) == 1 else f"data.train.{name}"
                raise InputError(
                    f"{where} is too small: it has {text.size:,} tokens to train on, and one sequence takes "
                    f"{spec.length:,}. Give more text, or lower data.length."
                )
        return Stream(list(texts.values()), self._mixture, spec, key=f"{int(seed)}/{int(salt)}")

    def held_out(self, spec: WindowSpec) -> dict[str, Sequence[Window]]:
        """By source. A source of which nothing is held out is left out."""
        return {
            name: HeldOutWindows(JoinedText(selection, spec, self._held_out_prefix + name), spec)
            for name, selection in self._held_out.items()
        }

    def held_out_documents(self) -> Iterator[np.ndarray]:
        """Each one's tokens, or those of the part of it that is held out."""
        for windows in self.held_out(WindowSpec(_TOKENS_A_READ)).values():
            stretches = (
                (document, window.tokens[window.segments == segment])
                for window in windows
                for segment, document in enumerate(window.documents, start=1)
            )
            for _, parts in itertools.groupby(stretches, key=lambda stretch: stretch[0]):
                yield np.concatenate([tokens for _, tokens in parts])

    def epochs(self, tokens: float) -> dict[str, float]:
        """The passes over each source when a run draws `tokens` in all."""
        return {name: tokens * self.shares[name] / text.tokens for name, text in self._train.items()}

    def check_fills_a_batch(self, rows: int, tokens_per_row: float) -> None:
        """`tokens_per_row` is the text that a row draws, which for a denoiser is more than data.length."""
        tokens = sum(text.tokens for name, text in self._train.items() if self.shares[name])
        if tokens < rows * tokens_per_row:
            fitting = int(tokens // tokens_per_row)
            smaller = f"train.batch_size to {fitting:,}, or data.length" if fitting else "data.length"
            raise InputError(
                f"data.train is too small for one batch: it has {tokens:,} tokens to train on, and {rows:,} "
                f"rows take {round(rows * tokens_per_row):,}. Give more text, or lower {smaller}."
            )

    def warn_of_repeats(self, tokens: float) -> None:
        for name, epochs in self.epochs(tokens).items():
            if epochs > HARMLESS_EPOCHS:
                what = "its data" if len(self._train) == 1 else f"the source {name}"
                logger.warning(
                    f"This run repeats {what} {epochs:,.1f} times ({self._train[name].tokens:,} tokens). "
                    f"Past about {HARMLESS_EPOCHS} passes a model gains little and starts to memorize: "
                    "watch the held-out loss, add text or train for less."
                )

    def locate(self, window: Window) -> list[tuple[str, int]]:
        """The file and line of each of a window's segments."""
        return [self.stores[window.source].origin(document) for document in window.documents]


def open_corpus(
    data: DataSettings,
    tokenizer: TokenizerSettings,
    *,
    sentinels: int = 100,
    given: Tokenizer | None = None,
    progress: Progress | None = None,
) -> Corpus:
    """Trains the tokenizer, unless one is `given` or named, and prepares whatever the cache lacks."""
    inputs = Inputs(data, progress)
    chosen = given or inputs.tokenizer(tokenizer, sentinels)
    corpus = Corpus(data, chosen, *inputs.stores(chosen))
    for name, store in corpus.stores.items():
        if store.counts:
            logger.info("Left out of the source %s: %s.", name, describe_counts(store.counts))
    return corpus
