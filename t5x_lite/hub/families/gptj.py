"""GPT-J: attention and MLP side by side, and rotary positions on a part of each head."""

from t5x_lite.hub.families import gpt
from t5x_lite.hub.families.base import Family, Json, Option, within
from t5x_lite.hub.families.tasks import TaskClass

_LAYER = {
    "attention.query": "attn.q_proj",
    "attention.key": "attn.k_proj",
    "attention.value": "attn.v_proj",
    "attention.output": "attn.out_proj",
    "attention_norm": "ln_1",
    "mlp.up": "mlp.fc_in",
    "mlp.down": "mlp.fc_out",
}


class GPTJ(Family):
    model_type = "gptj"
    title = "GPT-J"
    classes = {"model.embedding.table": "GPTJForCausalLM"}
    prefix = "transformer."

    fixed = {
        "layout": "decoder",
        "norm_place": "parallel",
        "mlp_biases": True,
        "positions": "rotary",
        "rotary_interleaved": True,
        "output_bias": True,
    }
    options = gpt.OPTIONS | {
        "vocab_size": Option("vocab_size", 50400),
        "n_embd": Option("d_model", 4096),
        "n_layer": Option("num_layers", 28),
        "n_head": Option("num_heads", 16),
        "n_inner": Option("mlp_dim", None),
        "n_positions": Option("max_positions", 2048),
        "activation_function": Option("activation", "gelu_new"),
        "tie_word_embeddings": Option("tie_embeddings", False),
        "resid_pdrop": Option("dropout", 0.0),
        "embd_pdrop": Option("dropout", 0.0),
        "attn_pdrop": Option("attention_dropout", 0.0),
    }
    assumed = {"rotary": True}

    modules = {
        "embedding": "transformer.wte",
        **within("decoder.layers", "transformer.h.{}", _LAYER),
        "decoder.final_norm": "transformer.ln_f",
        "head": "lm_head",
    }
    tasks = {"classify": TaskClass("score"), "extractive_qa": TaskClass("qa_outputs")}

    objectives = {"model.embedding.table": "causal_lm"}

    def read_config(self, config: Json) -> Json:
        keys = super().read_config(config)
        head_width = keys["d_model"] / keys["num_heads"]
        return keys | {"rotary_fraction": (config.get("rotary_dim", 64) or head_width) / head_width}

    def write_config(self, keys: Json, token_ids: Json) -> Json:
        rotated = round(keys["head_dim"] * keys["rotary_fraction"])
        return super().write_config(keys, token_ids) | {"rotary_dim": rotated}
