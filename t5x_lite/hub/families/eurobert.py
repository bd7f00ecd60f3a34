"""EuroBERT: LLaMA's network without the causal mask."""

from t5x_lite.hub.families.base import Option
from t5x_lite.hub.families.llama import Llama
from t5x_lite.hub.families.tasks import TaskClass


class EuroBert(Llama):
    model_type = "eurobert"
    title = "EuroBERT"
    classes = {"model.embedding.table": "EuroBertForMaskedLM"}

    fixed = Llama.fixed | {"layout": "encoder"}
    options = {name: option for name, option in Llama.options.items() if name != "mlp_bias"} | {
        "vocab_size": Option("vocab_size", 128256),
        "hidden_size": Option("d_model", 768),
        "num_hidden_layers": Option("num_layers", 12),
        "num_attention_heads": Option("num_heads", 12),
        "intermediate_size": Option("mlp_dim", 3072),
        "max_position_embeddings": Option("max_positions", 8192),
        "rms_norm_eps": Option("norm_epsilon", 1e-5),
    }
    assumed = Llama.assumed | {"mlp_bias": False}  # it would give the output layer a bias as well

    modules = {ours.replace("decoder.", "encoder."): theirs for ours, theirs in Llama.modules.items()}
    tasks = {
        "classify": TaskClass("classifier", "dense", "gelu", assumed={"classifier_pooling": ("bos", "late")}),
        "tag": TaskClass("classifier"),
    }

    objectives = {"model.embedding.table": "mlm"}
