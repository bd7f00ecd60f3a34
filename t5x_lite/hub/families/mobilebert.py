"""MobileBERT, with the bottlenecks, trigrams and NoNorm of the released model."""

from t5x_lite.data.tokenizers.base import Tokenizer
from t5x_lite.hub.families import bert
from t5x_lite.hub.families.base import Json, Option, Place, WeightMap, within
from t5x_lite.hub.families.tasks import TOKEN_TASKS, TaskClass
from t5x_lite.models.settings import ModelSettings

_LAYER = "mobilebert.encoder.layer.{}"
_BOTTLENECKS = {
    "entrance.dense": "bottleneck.input.dense",
    "entrance.norm": "bottleneck.input.LayerNorm",
    "attention_entrance.dense": "bottleneck.attention.dense",
    "attention_entrance.norm": "bottleneck.attention.LayerNorm",
    "exit": "output.bottleneck.dense",
    "exit_norm": "output.bottleneck.LayerNorm",
}


class MobileBert(bert.BertLike):
    model_type = "mobilebert"
    title = "MobileBERT"
    classes = {
        "sentence_head.kernel": "MobileBertForPreTraining",
        "model.head.bias": "MobileBertForMaskedLM",
        "model.embedding.table": "MobileBertModel",
    }
    prefix = "mobilebert."

    fixed = bert.ENCODER | {"block": "bottleneck", "stack": "trigram", "wide_output": True}
    options = bert.OPTIONS | {
        "hidden_size": Option("d_model", 512),
        "num_hidden_layers": Option("num_layers", 24),
        "num_attention_heads": Option("num_heads", 4),
        "intermediate_size": Option("mlp_dim", 512),
        "hidden_act": Option("activation", "relu"),
        "hidden_dropout_prob": Option("dropout", 0.0),
        "embedding_size": Option("embedding_dim", 128),
        "intra_bottleneck_size": Option("bottleneck_dim", 128),
        "use_bottleneck_attention": Option("bottleneck_values", False),
        "num_feedforward_networks": Option("stacked_mlps", 4),
    }
    assumed = {"trigram_input": True, "use_bottleneck": True, "normalization_type": "no_norm"}
    optional = bert.POOLER

    modules = {
        **bert.embeddings("mobilebert"),
        "encoder.trigrams": "mobilebert.embeddings.embedding_transformation",
        **bert.layers("mobilebert"),
        **within("encoder.layers", _LAYER, _BOTTLENECKS),
        "pooler.dense": "mobilebert.pooler.dense",
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.extension": Place("cls.predictions.dense.weight", transposed=True),
        **bert.output_layer("cls.predictions"),
    }
    heads = {"sentence_head": "cls.seq_relationship"}
    tasks = TOKEN_TASKS | {
        "classify": TaskClass("classifier", "mobilebert.pooler.dense", "tanh", switch="classifier_activation")
    }

    # The released model has no pooler, which our sentence tasks read.
    objectives = {"model.pooler.dense.kernel": "mlm_nsp", "model.embedding.table": "mlm"}

    def read_config(self, config: Json) -> Json:
        keys = super().read_config(config)
        return keys | {"head_dim": max(keys["bottleneck_dim"] // keys["num_heads"], 1)}

    def write_config(self, keys: Json, token_ids: Json) -> Json:
        return super().write_config(keys, token_ids) | {
            "key_query_shared_bottleneck": not keys["bottleneck_values"],
            "classifier_activation": keys["pooler"],
        }

    def weight_map(self, settings: ModelSettings) -> WeightMap:
        earlier = {}
        for index in range(settings.stacked_mlps - 1):
            earlier[f"earlier_mlps.{index}.up"] = f"ffn.{index}.intermediate.dense"
            earlier[f"earlier_mlps.{index}.down"] = f"ffn.{index}.output.dense"
            earlier[f"earlier_mlp_norms.{index}"] = f"ffn.{index}.output.LayerNorm"
        return {**self.modules, **within("encoder.layers", _LAYER, earlier)}

    def caveat(self, settings: ModelSettings, class_name: str) -> str | None:
        return "In Transformers, a text's last token reads the padding after it. Unpadded texts give our results."

    def suits(self, settings: ModelSettings, tokenizer: Tokenizer) -> bool:
        return (
            settings.embedding_width < settings.d_model and not settings.bottleneck_dim % settings.num_heads
        )
