"""BigBird: BERT with block-sparse attention."""

from t5x_lite.data.tokenizers.base import Tokenizer
from t5x_lite.hub.families import bert
from t5x_lite.hub.families.base import Json, Option, unsupported
from t5x_lite.hub.families.tasks import TOKEN_TASKS, two_layers
from t5x_lite.models.attention.bigbird import longest_dense
from t5x_lite.models.settings import ModelSettings

_PATTERNS = {"block_sparse": "bigbird", "original_full": "full"}


class BigBird(bert.Bert):
    model_type = "big_bird"
    title = "BigBird"
    classes = {
        "sentence_head.kernel": "BigBirdForPreTraining",
        "model.head.bias": "BigBirdForMaskedLM",
        "model.embedding.table": "BigBirdModel",
    }

    options = bert.OPTIONS | {
        "vocab_size": Option("vocab_size", 50358),
        "hidden_act": Option("activation", "gelu_new"),
        "max_position_embeddings": Option("max_positions", 4096),
        "rescale_embeddings": Option("scale_embeddings", False),
        "block_size": Option("sparse_block", 64),
        "num_random_blocks": Option("random_blocks", 3),
    }
    assumed = {"is_decoder": False, "use_bias": True}

    modules = {**bert.Bert.modules, "pooler.dense": "bert.pooler"}
    # Transformers' class for answers has an MLP before its output.
    tasks = {"classify": two_layers("classifier", None), "tag": TOKEN_TASKS["tag"]}

    def read_config(self, config: Json) -> Json:
        kind = config.get("attention_type") or "block_sparse"
        if kind not in _PATTERNS:
            raise unsupported("attention_type", kind, f"it should be {' or '.join(_PATTERNS)}")
        return super().read_config(config) | {"attention": _PATTERNS[kind]}

    def write_config(self, keys: Json, token_ids: Json) -> Json:
        kind = "block_sparse" if keys["attention"] == "bigbird" else "original_full"
        return super().write_config(keys, token_ids) | {
            "attention_type": kind,
            "num_random_blocks": max(keys["random_blocks"], 1),  # with none, Transformers fails on a long row
            "sep_token_id": token_ids["eos_token_id"],
        }

    def caveat(self, settings: ModelSettings, class_name: str) -> str | None:
        if settings.attention != "bigbird":
            return None
        return (
            f"Past {longest_dense(settings)} tokens, Transformers' results differ somewhat from those of "
            "t5x_lite: in evaluation, it puts the first block in the place of each random one."
        )

    def suits(self, settings: ModelSettings, tokenizer: Tokenizer) -> bool:
        return settings.attention == "bigbird"
