"""DistilBERT: BERT without segment embeddings or a pooler."""

from t5x_lite.hub.families import bert
from t5x_lite.hub.families.base import Family, Option, within
from t5x_lite.hub.families.tasks import TOKEN_TASKS, TaskClass

_LAYER = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "mlp.up": "ffn.lin1",
    "mlp.down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}


class DistilBert(Family):
    model_type = "distilbert"
    title = "DistilBERT"
    classes = {"model.head.bias": "DistilBertForMaskedLM", "model.embedding.table": "DistilBertModel"}
    prefix = "distilbert."

    fixed = bert.ENCODER | {"norm_epsilon": 1e-12}
    # `sinusoidal_pos_embds` needs no key: the files hold the sinusoids as a table, like learned positions.
    options = {
        "vocab_size": Option("vocab_size", 30522),
        "dim": Option("d_model", 768),
        "n_layers": Option("num_layers", 6),
        "n_heads": Option("num_heads", 12),
        "hidden_dim": Option("mlp_dim", 3072),
        "activation": Option("activation", "gelu"),
        "max_position_embeddings": Option("max_positions", 512),
        "tie_word_embeddings": Option("tie_embeddings", True),
        "dropout": Option("dropout", 0.1),
        "attention_dropout": Option("attention_dropout", 0.1),
        "initializer_range": Option("init_std", 0.02),
    }

    modules = {
        **bert.embeddings("distilbert"),
        **within("encoder.layers", "distilbert.transformer.layer.{}", _LAYER),
        "head.transform": "vocab_transform",
        "head.norm": "vocab_layer_norm",
        "head": "vocab_projector",
    }
    tasks = TOKEN_TASKS | {"classify": TaskClass("classifier", "pre_classifier", "relu")}

    objectives = {"model.embedding.table": "mlm"}
