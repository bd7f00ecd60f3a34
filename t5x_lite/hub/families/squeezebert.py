"""SqueezeBERT. Transformers holds its layers' projections as convolutions of width 1."""

from t5x_lite.hub.families import bert
from t5x_lite.hub.families.base import Json, Option, Place, unsupported, within
from t5x_lite.hub.families.tasks import TOKEN_TASKS, TaskClass

_LAYER = "transformer.encoder.layers.{}"
_CONVOLUTIONS = {
    "attention.query": "attention.query",
    "attention.key": "attention.key",
    "attention.value": "attention.value",
    "attention.output": "post_attention.conv1d",
    "mlp.up": "intermediate.conv1d",
    "mlp.down": "output.conv1d",
}
_NORMS = {"attention_norm": "post_attention.layernorm", "mlp_norm": "output.layernorm"}


class SqueezeBert(bert.BertLike):
    model_type = "squeezebert"
    title = "SqueezeBERT"
    classes = {"model.head.bias": "SqueezeBertForMaskedLM", "model.embedding.table": "SqueezeBertModel"}
    prefix = "transformer."

    # The layers' norms have this epsilon, whatever the option says.
    fixed = bert.ENCODER | {"block": "grouped", "norm_epsilon": 1e-12}
    options = {name: option for name, option in bert.OPTIONS.items() if name != "layer_norm_eps"} | {
        f"{name}_groups": Option("groups", 4) for name in ("q", "k", "v", "intermediate", "output")
    }
    assumed = {"post_attention_groups": 1, "layer_norm_eps": 1e-12}
    optional = bert.POOLER

    modules = {
        **bert.embeddings("transformer"),
        **{
            ours: Place(theirs, as_convolution=True)
            for ours, theirs in within("encoder.layers", _LAYER, _CONVOLUTIONS).items()
        },
        **within("encoder.layers", _LAYER, _NORMS),
        "pooler.dense": "transformer.pooler.dense",
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        **bert.output_layer("cls.predictions"),
    }
    tasks = TOKEN_TASKS | {"classify": TaskClass("classifier", "transformer.pooler.dense", "tanh")}

    objectives = {"model.embedding.table": "mlm"}

    def read_config(self, config: Json) -> Json:
        keys = super().read_config(config)
        if (width := config.get("embedding_size", 768)) != keys["d_model"]:
            raise unsupported("embedding_size", width, "it must equal hidden_size")
        return keys

    def write_config(self, keys: Json, token_ids: Json) -> Json:
        return super().write_config(keys, token_ids) | {"embedding_size": keys["d_model"]}
