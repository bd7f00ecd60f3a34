"""Longformer: RoBERTa with a sliding window, and projections of their own for the global tokens."""

from t5x_lite.data.tokenizers.base import Tokenizer
from t5x_lite.hub.families import bert
from t5x_lite.hub.families.base import Json, unsupported, within
from t5x_lite.hub.families.roberta import Roberta
from t5x_lite.models.settings import ModelSettings

_GLOBAL = {f"global_{name}": f"{name}_global" for name in ("query", "key", "value")}


class Longformer(Roberta):
    model_type = "longformer"
    title = "Longformer"
    classes = {"model.head.bias": "LongformerForMaskedLM", "model.embedding.table": "LongformerModel"}
    prefix = "longformer."

    fixed = bert.ENCODER | {"attention": "longformer"}
    options = bert.OPTIONS
    assumed = {"is_decoder": False, "attention_mode": "longformer", "autoregressive": False}

    modules = {
        **bert.embeddings("longformer"),
        **bert.layers("longformer"),
        **within("encoder.layers.attention", "longformer.encoder.layer.{}.attention.self", _GLOBAL),
        "pooler.dense": "longformer.pooler.dense",
        "head.transform": "lm_head.dense",
        "head.norm": "lm_head.layer_norm",
        **bert.output_layer("lm_head"),
    }
    # Transformers' class for answers makes each question global, where we have a fixed count.
    tasks = {task: Roberta.tasks[task] for task in ("classify", "tag")}

    def read_config(self, config: Json) -> Json:
        given = 512 if config.get("attention_window") is None else config["attention_window"]
        widths = set(given) if isinstance(given, list) else {given}
        if len(widths) != 1:
            raise unsupported("attention_window", given, "every layer must have the same")
        if (width := widths.pop()) % 2 or width < 2:
            raise unsupported("attention_window", given, "it must be even and positive")
        count = config.get("global_tokens", _unasked_global_tokens(str(config.get("architectures"))))
        return super().read_config(config) | {"window": width // 2 + 1, "global_tokens": count}

    def write_config(self, keys: Json, token_ids: Json) -> Json:
        return super().write_config(keys, token_ids) | {
            "attention_window": [max(2 * (keys["window"] - 1), 2)] * keys["num_layers"],
            "global_tokens": keys["global_tokens"],  # Transformers keeps it, but only we read it
            "sep_token_id": token_ids["eos_token_id"],
        }

    def caveat(self, settings: ModelSettings, class_name: str) -> str | None:
        if settings.global_tokens == _unasked_global_tokens(class_name):
            return None
        return (
            "Transformers takes the global tokens from its caller. For the same results, pass "
            f"global_attention_mask, with 1 for the first {settings.global_tokens} of each row and 0 for the rest."
        )

    def suits(self, settings: ModelSettings, tokenizer: Tokenizer) -> bool:
        return settings.attention == "longformer" and tokenizer.vocabulary.pad != tokenizer.vocabulary.eos


def _unasked_global_tokens(class_name: str) -> int:
    """How many tokens the class makes global when it is given no mask."""
    return int("ForSequenceClassification" in class_name)
