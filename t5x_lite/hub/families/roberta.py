"""RoBERTa and XLM-R, whose positions count on from the padding token's id."""

from t5x_lite.data.tokenizers.base import Tokenizer
from t5x_lite.hub.families import bert
from t5x_lite.hub.families.base import Json, Option
from t5x_lite.hub.families.tasks import TOKEN_TASKS, two_layers
from t5x_lite.models.settings import ModelSettings


class Roberta(bert.BertLike):
    model_type = "roberta"
    title = "RoBERTa"
    classes = {"model.head.bias": "RobertaForMaskedLM", "model.embedding.table": "RobertaModel"}
    prefix = "roberta."

    options = bert.OPTIONS | {"vocab_size": Option("vocab_size", 50265)}
    activations = {"gelu": "gelu"}  # Transformers' head has this one whatever the layers have, unlike ours
    optional = bert.POOLER

    modules = {
        **bert.embeddings("roberta"),
        **bert.layers("roberta"),
        "pooler.dense": "roberta.pooler.dense",
        "head.transform": "lm_head.dense",
        "head.norm": "lm_head.layer_norm",
        **bert.output_layer("lm_head"),
    }
    tasks = TOKEN_TASKS | {"classify": two_layers("classifier", "tanh")}

    objectives = {"model.embedding.table": "mlm"}

    def read_config(self, config: Json) -> Json:
        keys, offset = super().read_config(config), config.get("pad_token_id", 1) + 1
        return keys | {"position_offset": offset, "max_positions": keys["max_positions"] - offset}

    def write_config(self, keys: Json, token_ids: Json) -> Json:
        rows = keys["max_positions"] + token_ids["pad_token_id"] + 1
        return super().write_config(keys, token_ids) | {"max_position_embeddings": rows}

    def suits(self, settings: ModelSettings, tokenizer: Tokenizer) -> bool:
        # Transformers gives no position to a token with the padding's id, so no real token may have it.
        return settings.position_offset > 0 and tokenizer.vocabulary.pad != tokenizer.vocabulary.eos


class XLMRoberta(Roberta):
    model_type = "xlm-roberta"
    title = "XLM-R"
    classes = {"model.head.bias": "XLMRobertaForMaskedLM", "model.embedding.table": "XLMRobertaModel"}

    options = bert.OPTIONS

    def suits(self, settings: ModelSettings, tokenizer: Tokenizer) -> bool:
        return super().suits(settings, tokenizer) and tokenizer.pipeline.model["type"] == "Unigram"
