"""ELECTRA. Transformers keeps its discriminator and its generator as two models."""

from t5x_lite.hub.families import bert
from t5x_lite.hub.families.base import Json, Option
from t5x_lite.hub.families.tasks import TOKEN_TASKS, two_layers

GENERATOR = "generator"  # the network's name in a run, and its folder's in an export


class Electra(bert.BertLike):
    model_type = "electra"
    title = "ELECTRA"
    classes = {
        "detector.output.kernel": "ElectraForPreTraining",
        "model.head.bias": "ElectraForMaskedLM",
        "model.embedding.table": "ElectraModel",
    }
    prefix = "electra."

    options = bert.OPTIONS | {
        "embedding_size": Option("embedding_dim", 128),
        "hidden_size": Option("d_model", 256),
        "num_attention_heads": Option("num_heads", 4),
        "intermediate_size": Option("mlp_dim", 1024),
    }
    # Transformers' generator has this one in its head, whatever the layers have.
    activations = {"gelu": "gelu"}

    modules = {
        **bert.embeddings("electra"),
        "encoder.embedding_projection": "electra.embeddings_project",
        **bert.layers("electra"),
        "head.transform": "generator_predictions.dense",
        "head.norm": "generator_predictions.LayerNorm",
        "head": "generator_lm_head",
    }
    heads = {
        "detector.transform": "discriminator_predictions.dense",
        "detector.output": "discriminator_predictions.dense_prediction",
    }
    tasks = TOKEN_TASKS | {"classify": two_layers("classifier", "gelu")}

    objectives = {"model.head.bias": "mlm", "detector.output.kernel": "replaced_token_detection"}

    def read_config(self, config: Json) -> Json:
        keys = super().read_config(config)
        return keys | {"embedding_dim": None} if keys["embedding_dim"] == keys["d_model"] else keys

    def write_config(self, keys: Json, token_ids: Json) -> Json:
        width = keys["embedding_dim"] or keys["d_model"]
        return super().write_config(keys, token_ids) | {"embedding_size": width}


def generator_name(name: str) -> str:
    """A run's name for what is called `name` in a generator that stands alone."""
    shared = ("embedding", "encoder.positions", "encoder.token_types", "encoder.embedding_norm")
    inner = name.removeprefix("model.")
    return name if inner.rpartition(".")[0] in shared else f"{GENERATOR}.{inner}"
