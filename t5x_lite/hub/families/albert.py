"""ALBERT: one shared layer over factorized embeddings."""

from t5x_lite.hub.families import bert
from t5x_lite.hub.families.base import Option, within
from t5x_lite.hub.families.tasks import TOKEN_TASKS, TaskClass

_LAYER = {
    "attention.query": "attention.query",
    "attention.key": "attention.key",
    "attention.value": "attention.value",
    "attention.output": "attention.dense",
    "attention_norm": "attention.LayerNorm",
    "mlp.up": "ffn",
    "mlp.down": "ffn_output",
    "mlp_norm": "full_layer_layer_norm",
}


class Albert(bert.BertLike):
    model_type = "albert"
    title = "ALBERT"
    classes = {
        "sentence_head.kernel": "AlbertForPreTraining",
        "model.head.bias": "AlbertForMaskedLM",
        "model.embedding.table": "AlbertModel",
    }
    prefix = "albert."

    fixed = bert.ENCODER | {"share_layers": True}
    options = bert.OPTIONS | {
        "vocab_size": Option("vocab_size", 30000),
        "embedding_size": Option("embedding_dim", 128),
        "hidden_size": Option("d_model", 4096),
        "num_attention_heads": Option("num_heads", 64),
        "intermediate_size": Option("mlp_dim", 16384),
        "hidden_act": Option("activation", "gelu_new"),
        "hidden_dropout_prob": Option("dropout", 0.0),
        "attention_probs_dropout_prob": Option("attention_dropout", 0.0),
    }
    assumed = {"num_hidden_groups": 1, "inner_group_num": 1}
    optional = bert.POOLER

    modules = {
        **bert.embeddings("albert"),
        "encoder.embedding_projection": "albert.encoder.embedding_hidden_mapping_in",
        **within("encoder.layers", "albert.encoder.albert_layer_groups.{}.albert_layers.0", _LAYER),
        "pooler.dense": "albert.pooler",
        "head.transform": "predictions.dense",
        "head.norm": "predictions.LayerNorm",
        **bert.output_layer("predictions"),
    }
    heads = {"sentence_head": "sop_classifier.classifier"}
    tasks = TOKEN_TASKS | {"classify": TaskClass("classifier", "albert.pooler", "tanh")}

    objectives = {"sentence_head.kernel": "mlm_sop", "model.embedding.table": "mlm"}
