"""BERT, and what its relatives take from it."""

from t5x_lite.hub.families.base import Family, Json, Option, Place, within
from t5x_lite.hub.families.tasks import TOKEN_TASKS, TaskClass

ENCODER = {
    "layout": "encoder",
    "norm_place": "post",
    "attention_biases": True,
    "mlp_biases": True,
    "embedding_norm": True,
    "output_transform": True,
    "output_bias": True,
}

OPTIONS = {
    "vocab_size": Option("vocab_size", 30522),
    "hidden_size": Option("d_model", 768),
    "num_hidden_layers": Option("num_layers", 12),
    "num_attention_heads": Option("num_heads", 12),
    "intermediate_size": Option("mlp_dim", 3072),
    "hidden_act": Option("activation", "gelu"),
    "max_position_embeddings": Option("max_positions", 512),
    "type_vocab_size": Option("token_types", 2),
    "layer_norm_eps": Option("norm_epsilon", 1e-12),
    "tie_word_embeddings": Option("tie_embeddings", True),
    "hidden_dropout_prob": Option("dropout", 0.1),
    "attention_probs_dropout_prob": Option("attention_dropout", 0.1),
    "initializer_range": Option("init_std", 0.02),
}

POOLER = {"pooler": "model.pooler.dense.kernel"}


def embeddings(base: str) -> dict[str, str]:
    return {
        "embedding": f"{base}.embeddings.word_embeddings",
        "encoder.positions": f"{base}.embeddings.position_embeddings",
        "encoder.token_types": f"{base}.embeddings.token_type_embeddings",
        "encoder.embedding_norm": f"{base}.embeddings.LayerNorm",
    }


def layers(base: str) -> dict[str, str]:
    layer = {
        "attention.query": "attention.self.query",
        "attention.key": "attention.self.key",
        "attention.value": "attention.self.value",
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }
    return within("encoder.layers", f"{base}.encoder.layer.{{}}", layer)


def output_layer(head: str) -> dict[str, str | Place]:
    return {"head": f"{head}.decoder", "head.bias": Place(f"{head}.decoder.bias", copies=(f"{head}.bias",))}


class BertLike(Family):
    fixed = ENCODER
    options = OPTIONS
    assumed = {"is_decoder": False}

    def write_config(self, keys: Json, token_ids: Json) -> Json:
        # These classes always look a segment up.
        return super().write_config(keys, token_ids) | {"type_vocab_size": max(keys["token_types"], 1)}


class Bert(BertLike):
    model_type = "bert"
    title = "BERT"
    classes = {
        "sentence_head.kernel": "BertForPreTraining",
        "model.head.bias": "BertForMaskedLM",
        "model.embedding.table": "BertModel",
    }
    prefix = "bert."

    optional = POOLER

    modules = {
        **embeddings("bert"),
        **layers("bert"),
        "pooler.dense": "bert.pooler.dense",
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        **output_layer("cls.predictions"),
    }
    heads = {"sentence_head": "cls.seq_relationship"}
    tasks = TOKEN_TASKS | {"classify": TaskClass("classifier", "bert.pooler.dense", "tanh")}

    objectives = {"sentence_head.kernel": "mlm_nsp", "model.embedding.table": "mlm"}
