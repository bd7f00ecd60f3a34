"""GPT-1 and GPT-2, which hold queries, keys and values in one matrix."""

from t5x_lite.hub.families.base import Family, Json, Option, Place, within
from t5x_lite.hub.families.tasks import TOKEN_TASKS, TaskClass

OPTIONS = {
    "vocab_size": Option("vocab_size", 50257),
    "n_embd": Option("d_model", 768),
    "n_layer": Option("num_layers", 12),
    "n_head": Option("num_heads", 12),
    "n_positions": Option("max_positions", 1024),
    "layer_norm_epsilon": Option("norm_epsilon", 1e-5),
    "tie_word_embeddings": Option("tie_embeddings", True),
    "resid_pdrop": Option("dropout", 0.1),
    "embd_pdrop": Option("dropout", 0.1),
    "attn_pdrop": Option("attention_dropout", 0.1),
    "initializer_range": Option("init_std", 0.02),
}

_DECODER: Json = {"layout": "decoder", "attention_biases": True, "mlp_biases": True}

_LAYER = {
    "attention.output": "attn.c_proj",
    "attention_norm": "ln_1",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
    "mlp_norm": "ln_2",
}

_LAYERS: dict[str, str | Place] = {
    "decoder.layers.attention.query": Place("transformer.h.{}.attn.c_attn", third=0),
    "decoder.layers.attention.key": Place("transformer.h.{}.attn.c_attn", third=1),
    "decoder.layers.attention.value": Place("transformer.h.{}.attn.c_attn", third=2),
    **within("decoder.layers", "transformer.h.{}", _LAYER),
}


class GPT2(Family):
    model_type = "gpt2"
    title = "GPT-2"
    classes = {"model.embedding.table": "GPT2LMHeadModel"}
    prefix = "transformer."

    fixed = _DECODER | {"init": "depth_scaled"}
    options = OPTIONS | {
        "n_inner": Option("mlp_dim", None),
        "activation_function": Option("activation", "gelu_new"),
        "scale_attn_weights": Option("scale_attention", True),
    }
    assumed = {"scale_attn_by_inverse_layer_idx": False}

    modules = {
        "embedding": "transformer.wte",
        "decoder.positions": "transformer.wpe",
        **_LAYERS,
        "decoder.final_norm": "transformer.ln_f",
        "head": "lm_head",
    }
    tasks = TOKEN_TASKS | {"classify": TaskClass("score")}
    inputs_first = True

    objectives = {"model.embedding.table": "causal_lm"}


class GPT1(Family):
    model_type = "openai-gpt"
    title = "GPT-1"
    classes = {"model.embedding.table": "OpenAIGPTLMHeadModel"}
    prefix = "transformer."

    fixed = _DECODER | {"norm_place": "post"}
    options = OPTIONS | {
        "vocab_size": Option("vocab_size", 40478),
        "n_positions": Option("max_positions", 512),
        "afn": Option("activation", "gelu"),
    }
    activations = {"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"}

    modules = {
        "embedding": "transformer.tokens_embed",
        "decoder.positions": "transformer.positions_embed",
        **_LAYERS,
        "head": "lm_head",
    }
    tasks = {"classify": TaskClass("score")}
    inputs_first = True

    objectives = {"model.embedding.table": "causal_lm"}
