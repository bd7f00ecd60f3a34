"""The keys of `model` that every Transformer has. Parts declare their own, and `models.config` joins them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from t5x_lite.config.keys import key
from t5x_lite.config.validate import identity, overridden
from t5x_lite.errors import InputError
from t5x_lite.kernels.attention.names import Backend
from t5x_lite.text import listed

Layout = Literal["encoder", "decoder", "encoder_decoder"]

MOST_LAYERS = 10_000  # more is a slip, and would hang as the config loads

# The identity keys that leave a trained network's predictions alone. `init_from` fixes all the others.
TRAINING_KEYS = frozenset(
    {
        "dropout",
        "attention_dropout",
        "mlp_dropout",
        "output_dropout",
        "init",
        "init_std",
        "init_gain",
        "residual_init_std",
        "position_init_std",
        "zero_init_outputs",
        "primed_attention",
        "mup_base_width",
        "redraw_features",
        "balancing_weight",
        "balancing_pooled",
        "balancing_rate",
        "router_z_loss",
    }
)
METHOD_KEYS = ("lora_rank", "adapter_width", "prompt_tokens")  # any of them freezes the model's own weights
# These can be multiplied out into ordinary weights.
MERGEABLE_KEYS = frozenset({"lora_rank", "lora_alpha", "lora_targets", "weight_bits", "weight_rank"})
PEFT_KEYS = MERGEABLE_KEYS | {*METHOD_KEYS, "prompts_per_row"}
_LAYER_KEYS = frozenset(
    {"block", "attention", "window", "num_kv_heads", "qk_norm", "attention_biases"}
    | {"mlp", "mlp_dim", "activation", "gated_mlp", "mlp_biases", "num_experts"}
)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The `settings` that each part is built with. The keys that parts declare are attributes too."""

    layout: Layout = key("decoder", "BERT's, GPT's or T5's arrangement of stacks.")
    d_model: int = key(512, "Width of the residual stream.", ge=1)
    num_layers: int = key(6, "Layers in each stack.", ge=1, le=MOST_LAYERS)
    num_decoder_layers: int | None = key(
        None, "An encoder-decoder's decoder layers, if not `num_layers`.", ge=1, le=MOST_LAYERS
    )
    share_layers: bool = key(False, "All layers of a stack use the same weights, as in ALBERT.")
    stack: str = key(
        "plain",
        "`plain`; `hourglass`, with shorter middle layers; or `trigram`, with MobileBERT's embeddings.",
    )
    block: str = key(
        "plain",
        "What a layer is made of: `plain`, `bottleneck` (MobileBERT), `grouped` (SqueezeBERT) or `module:Class`.",
    )
    layer_types: tuple[dict[str, Any], ...] | None = key(
        None,
        'Keys that differ between layers, which take the entries in turn: `[{}, {"mlp": "my_file:MyMLP"}]`.',
    )

    attention: str = key(
        "full",
        "The pattern of self-attention: `full`, `banded`, `dilated`, `longformer`, `bigbird`, `linformer`, "
        "`performer`, `transformer_xl`, `disentangled` (DeBERTa) or `module:Class`.",
    )
    window: int = key(
        256,
        "In `banded`, `dilated` and `longformer`, a token sees those less than this many steps away.",
        ge=1,
    )
    full_attention_every: int | None = key(None, "Layers 0, N, 2N, ... of a banded stack stay full.", ge=2)
    first_full_layer: int = key(
        0, "With `full_attention_every`, the first layer that stays full: 5 in Gemma 3.", ge=0
    )
    encoder_window: int | None = key(
        None, "The `window` of an encoder-decoder's encoder, if it differs.", ge=1
    )
    num_heads: int = key(8, "Query heads.", ge=1)
    num_kv_heads: int | None = key(None, "Key and value heads, if fewer: 1 is multi-query attention.", ge=1)
    head_dim: int | None = key(None, "Width of a head, if not `d_model / num_heads`.", ge=1)
    scale_attention: bool = key(True, "Divide attention logits by the root of the head's width. T5 does not.")
    attention_scale_width: float | None = key(
        None, "`scale_attention` divides by the root of this, if not of the head's width.", gt=0
    )
    attention_softcap: float | None = key(
        None, "Attention logits become `cap * tanh(logits / cap)`: 50 in Gemma 2.", gt=0
    )
    qk_norm: bool = key(False, "Normalize each head's queries and keys.")
    qk_norm_across_heads: bool = key(False, "`qk_norm` normalizes all the heads together, as in OLMo 2.")
    attention_biases: bool = key(False, "The attention projections have biases.")
    attention_output_bias: bool | None = key(
        None, "Attention's output projection has a bias, if not as `attention_biases` says. Qwen2's has none."
    )

    mlp: str = key("plain", "The MLP of each layer: `plain` or `module:Class`.")
    mlp_dim: int | None = key(None, "Hidden width of the MLP, if not `4 * d_model`.", ge=1)
    activation: Literal["relu", "squared_relu", "gelu", "gelu_tanh", "quick_gelu", "silu"] = key(
        "gelu", "The MLP's activation."
    )
    gated_mlp: bool = key(False, "The activation gates a second projection: GeGLU, SwiGLU.")
    mlp_biases: bool = key(False, "The MLP's projections have biases.")
    num_experts: int = key(1, "Over 1, the MLP is a mixture of this many experts.", ge=1, le=2**16)
    experts_every: int = key(
        1, "Only every Nth layer has experts: 2 in Switch Transformer.", ge=1, le=MOST_LAYERS
    )

    norm: Literal["layer", "rms"] = key("layer", "LayerNorm, with a bias, or RMSNorm.")
    norm_biases: bool = key(True, "LayerNorm has its bias. ModernBERT's has none.")
    norm_place: Literal["pre", "post", "sandwich", "output", "parallel", "parallel_own_norms"] = key(
        "pre",
        "Before each sublayer; after its residual sum; on its input and its output (Gemma); on its output alone "
        "(OLMo 2); or before attention and MLP side by side, which share a norm (GPT-J) or do not (GPT-NeoX).",
    )
    first_attention_norm: bool = key(
        True, "The first layer normalizes its attention's input. ModernBERT's does not."
    )
    norm_epsilon: float = key(1e-6, "Added to the variance.", gt=0)

    positions: str = key(
        "learned", "`learned`, `sinusoidal`, `relative` (T5's), `rotary`, `alibi`, `none` or `module:Class`."
    )
    max_positions: int | None = key(
        None, "Longest sequence of learned positions, if not `data.length`.", ge=1
    )
    position_offset: int = key(
        0, "Unused rows before the first learned position: 2 in RoBERTa and BART.", ge=0
    )
    relative_buckets: int = key(32, "Buckets of relative distance.", ge=4)
    relative_max_distance: int = key(128, "Distances past this share the last bucket.", ge=4)
    relative_per_layer: bool = key(False, "Each layer has a relative bias of its own, as in UMT5.")
    rotary_base: float = key(10000.0, "Base of the rotary wavelengths.", gt=1)
    rotary_fraction: float = key(1.0, "Share of each head that is rotated.", gt=0, le=1)
    rotary_interleaved: bool = key(False, "Rotate neighbouring features (GPT-J), not the two halves (LLaMA).")
    rotary_interpolation: float = key(1.0, "Positions are divided by this, to stretch a context.", gt=0)
    rotary_scaling: Literal["linear", "llama3", "yarn"] = key(
        "linear",
        "`linear` stretches every wavelength. Llama 3's rule and YaRN leave the short ones as they are.",
    )
    rotary_original_length: int | None = key(
        None, "For those two rules, the context before stretching.", ge=1
    )
    rotary_ramp: tuple[float, float] | None = key(
        None,
        "Features that turn fewer times than the first number in that context are stretched, and more than the "
        "second are not. By default 1,4 for `llama3` and 1,32 for `yarn`.",
    )
    rotary_gain: float | None = key(
        None, "YaRN multiplies queries and keys by this, if not by `1 + 0.1 ln(rotary_interpolation)`.", gt=0
    )
    local_rotary_base: float | None = key(
        None, "The base in banded layers, if they have their own. They are then never stretched.", gt=1
    )

    vocab_size: int | None = key(None, "Embedding rows, if not the tokenizer's size rounded up.", ge=1)
    vocab_multiple: int = key(1, "The tokenizer's size is rounded up to a multiple of this.", ge=1)
    embedding_dim: int | None = key(None, "Width of factorized embeddings, projected to `d_model`.", ge=1)
    share_embeddings: bool = key(True, "An encoder-decoder's stacks read one table. T5Gemma's have one each.")
    token_types: int = key(0, "Rows of segment embeddings: 2 in BERT.", ge=0)
    embedding_norm: bool = key(False, "Normalize the summed embeddings.")
    scale_embeddings: bool = key(False, "Multiply token embeddings by the root of their width.")
    decoder_start: Literal["pad", "eos", "bos"] = key("pad", "First input of an encoder-decoder's decoder.")

    tie_embeddings: bool = key(True, "The output layer is the token embedding.")
    scale_output: bool = key(False, "Divide the output layer's input by the root of its width: T5 when tied.")
    output_transform: bool = key(False, "BERT's dense layer, activation and norm before the output layer.")
    output_transform_bias: bool = key(True, "That dense layer has a bias.")
    output_bias: bool = key(False, "The output layer has a bias.")
    logit_softcap: float | None = key(None, "Logits become `cap * tanh(logits / cap)`: 30 in Gemma 2.", gt=0)
    wide_output: bool = key(
        False, "The output layer reads all of `d_model`, with columns of its own past `embedding_dim`."
    )
    pooler: bool = key(False, "BERT's dense layer over the first token.")

    dropout: float = key(
        0.0,
        "Rate on the embeddings and on each sublayer's output. None suits fine-tuning: the model's own, or 0.1.",
        ge=0,
        lt=1,
    )
    attention_dropout: float | None = key(None, "Rate on attention weights, if not `dropout`.", ge=0, lt=1)
    mlp_dropout: bool = key(False, "`dropout` also applies inside the MLP, as in T5.")
    output_dropout: bool = key(False, "`dropout` also applies to each stack's output, as in T5.")
    init: Literal["normal", "depth_scaled", "fan_in", "glorot"] = key(
        "normal",
        "Normal at `init_std`; the same with GPT-2's smaller residual outputs; T5's, by fan-in; or by both fans.",
    )
    init_std: float = key(0.02, "Standard deviation of the normal initializers.", gt=0)
    init_gain: float = key(1.0, "A factor on the projections that start by their fans.", gt=0)
    residual_init_std: float | None = key(
        None, "For what writes into the residual stream, in place of what `init` gives.", gt=0
    )
    position_init_std: float | None = key(None, "For learned positions, if not as for tokens.", gt=0)
    zero_init_outputs: bool = key(False, "What writes into the residual stream starts at zero.")
    primed_attention: bool = key(
        False,
        "Initializes attention to shorten the first plateau. It favours near tokens, through relative bias or an "
        "encoder's learned positions. Cross-attention favours tokens like the query, and RETRO's copies its "
        "neighbours.",
    )
    mup_base_width: int | None = key(
        None,
        "Turns on µP: the learning rate and `init_std` that suit this `d_model` serve at any other.",
        ge=1,
    )

    lora_rank: int | None = key(None, "Freezes the model, and trains LoRA's updates of this rank.", ge=1)
    lora_alpha: float = key(16.0, "LoRA's updates are scaled by this over their rank.", gt=0)
    lora_targets: tuple[str, ...] | None = key(
        None, "The layers' projections that LoRA updates, such as `query,value`. By default, all."
    )
    adapter_width: int | None = key(
        None, "Freezes the model, and trains a bottleneck this wide after each sublayer.", ge=1
    )
    prompt_tokens: int | None = key(
        None, "Freezes the model, and trains this many vectors that open each text.", ge=1
    )
    prompts_per_row: int = key(8, "In prompt tuning, the most texts that share a packed row.", ge=1)
    weight_bits: Literal[4, 8] | None = key(
        None, "Stores the layers' matrices in this many bits, and token tables in 8. They are then frozen."
    )
    weight_rank: int | None = key(
        None,
        "Stores each of the layers' matrices as two factors of this rank, where those are smaller.",
        ge=1,
    )

    attention_backend: Backend = key("auto", "The kernel that computes attention.", execution=True)
    dtype: Literal["auto", "bfloat16", "float32", "float8"] = key(
        "auto",
        "Precision of activations: by default bfloat16 on an accelerator. A CPU keeps float32, but trains with "
        "bfloat16 matmuls where it has them. `float8` is bfloat16, with the layers' matmuls in FP8 in training.",
        execution=True,
    )
    scan_layers: bool | None = key(
        None,
        "Compile one layer and loop over it. By default on a TPU, and past 32 layers elsewhere.",
        execution=True,
    )
    remat: Literal["none", "matmuls", "attention", "qkv", "full"] = key(
        "none",
        "Recompute activations in the backward pass, keeping only: every projection's output; Q, K, V and "
        "attention's output; Q, K and V; or, with `full`, each layer's input.",
        execution=True,
    )
    loss_chunks: int | None = key(
        None, "Pieces that the vocabulary loss runs in. By default, chosen by size.", execution=True, ge=1
    )
    # The values of the keys that parts from outside the package declare.
    part_keys: dict[str, Any] = field(default_factory=dict, metadata={"is_key": False})

    def __post_init__(self) -> None:
        if self.head_dim is None and self.d_model % self.num_heads:
            fitting = [heads for heads in range(1, 129) if self.d_model % heads == 0]
            raise InputError(
                f"model.num_heads={self.num_heads} does not divide model.d_model={self.d_model}. "
                f"Use one of {fitting}, or set model.head_dim."
            )
        if self.num_heads % self.kv_heads:
            raise InputError(
                f"model.num_kv_heads={self.kv_heads} must divide model.num_heads={self.num_heads}."
            )
        if self.embedding_width != self.d_model and self.tie_embeddings and not self.output_transform:
            raise InputError(
                "Tied embeddings of another width than model.d_model need model.output_transform=true "
                "to project back, or model.tie_embeddings=false."
            )
        if self.layout != "encoder_decoder" and self.num_decoder_layers not in (None, self.num_layers):
            raise InputError(
                f"model.num_decoder_layers is for an encoder-decoder. The {self.layout} has model.num_layers."
            )
        if (
            self.mup_base_width
            and self.norm_place == "post"
            and self.tie_embeddings
            and not self.output_transform
        ):
            raise InputError(
                "model.mup_base_width needs a weight of its own to scale the logits, and a post-norm model with "
                "tied embeddings has none. Set model.tie_embeddings=false or model.norm_place=pre."
            )
        if self.relative_max_distance <= self.relative_buckets // 2:
            raise InputError("model.relative_max_distance must be more than half of model.relative_buckets.")
        if self.wide_output and (not self.output_transform or self.mup_base_width):
            raise InputError("model.wide_output needs model.output_transform=true, and does not suit µP.")
        if self.rotary_scaling != "linear" and not self.rotary_original_length:
            raise InputError(
                f"model.rotary_scaling={self.rotary_scaling} needs model.rotary_original_length."
            )
        if self.rotary_ramp and not 0 < self.rotary_ramp[0] < self.rotary_ramp[1]:
            raise InputError("model.rotary_ramp is two rising numbers of turns, such as 1,32.")
        if self.first_full_layer >= (self.full_attention_every or self.first_full_layer + 1):
            raise InputError("model.first_full_layer must be less than model.full_attention_every.")
        if not self.first_attention_norm and self.norm_place != "pre":
            raise InputError("model.first_attention_norm=false needs model.norm_place=pre.")
        if self.lora_targets == ():
            raise InputError("model.lora_targets is empty. Name some projections, or set it to None for all.")
        if self.layer_types is not None and (self.share_layers or not self.layer_types):
            raise InputError("model.layer_types needs at least one entry, and model.share_layers=false.")
        if self.num_experts > 1:
            self._check_experts()
        elif self.mlp == "experts" and not self.layer_types:
            raise InputError("model.mlp=experts needs model.num_experts over 1.")

    def _check_experts(self) -> None:
        if self.block in ("bottleneck", "grouped"):
            raise InputError(f"model.block={self.block} has its own MLP, so model.num_experts must be 1.")
        if self.experts_every > (1 if self.share_layers else min(self.num_layers, self.decoder_depth)):
            raise InputError(
                f"With model.experts_every={self.experts_every}, a stack has no layer with experts."
            )

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["part_keys"][name]
        except KeyError:
            raise AttributeError(f"model.{name} is not a config key") from None

    def __hash__(self) -> int:
        # A module's settings are part of its structure, which `jax.jit` hashes.
        return hash(repr(self))

    def architecture(self) -> dict[str, Any]:
        """Returns the keys that decide what a trained network predicts, without its LoRA or quantization."""
        return {
            name: value for name, value in identity(self).items() if name not in TRAINING_KEYS | PEFT_KEYS
        }

    def with_keys(self, keys: Mapping[str, Any], section: str = "model") -> "ModelSettings":
        """Returns the settings of a second network: these with other `keys`, and without LoRA or quantization.

        `section` is where the user gave the keys, for messages.
        """
        plain = {each.name: each.default for each in fields(self) if each.name in PEFT_KEYS}
        return overridden(self, plain | dict(keys), f"{section}.")

    @property
    def layer_cycle(self) -> tuple[dict[str, Any], ...]:
        """Returns the keys that layers take in turn: `layer_types`, and no experts where `experts_every` says so."""
        entries, every = self.layer_types or ({},), self.experts_every if self.num_experts > 1 else 1
        return tuple(
            entries[layer % len(entries)] | ({"num_experts": 1} if (layer + 1) % every else {})
            for layer in range(math.lcm(len(entries), every))
        )

    def of_layer(self, layer: int) -> "ModelSettings":
        """Returns the settings that one layer is built with."""
        if not self.layer_types and len(self.layer_cycle) == 1:
            return self
        keys = self.layer_cycle[layer % len(self.layer_cycle)]
        if keys.get("num_experts", 1) != 1:
            raise InputError(
                "model.layer_types can only take a layer's experts away, with a num_experts of 1."
            )
        for name in keys.keys() & {each.name for each in fields(ModelSettings)} - _LAYER_KEYS:
            raise InputError(
                f"model.layer_types cannot set {name}, which all layers share.",
                hint=f"It can set a part's own keys, and {listed(sorted(_LAYER_KEYS), 20)}.",
            )
        dense = {"mlp": "plain"} if "num_experts" in keys and keys.get("mlp", self.mlp) == "experts" else {}
        return overridden(
            self, {**keys, "layer_types": None, "experts_every": 1} | dense, "model.layer_types."
        )

    @property
    def layer_settings(self) -> list["ModelSettings"]:
        """Lists the settings of each entry of `layer_cycle`."""
        return [self.of_layer(layer) for layer in range(len(self.layer_cycle))]

    def layer_groups(self, depth: int) -> list[int]:
        """Returns each layer's group. Layers with equal entries of `layer_types` share one, and are stacked."""
        entries = self.layer_cycle
        kinds = [entry for index, entry in enumerate(entries) if entry not in entries[:index]]
        return [kinds.index(entries[layer % len(entries)]) for layer in range(depth)]

    @property
    def layer_period(self) -> int:
        """Returns after how many layers their keys and their windows repeat."""
        is_banded = any(own.attention == "banded" for own in self.layer_settings)
        return math.lcm(len(self.layer_cycle), (is_banded and self.full_attention_every) or 1)

    def window_of(self, layer: int, *, causal: bool = True) -> int | None:
        """Returns the band of this layer's self-attention, or None where it is full."""
        own, every = self.of_layer(layer), self.full_attention_every
        if own.attention != "banded" or (every and layer % every == self.first_full_layer):
            return None
        return (self.layout == "encoder_decoder" and not causal and self.encoder_window) or own.window

    def prompt_places(self, *, packed: bool) -> int:
        """Returns how much longer prompt tuning makes a row."""
        return (self.prompt_tokens or 0) * (self.prompts_per_row if packed else 1)

    @property
    def is_frozen(self) -> bool:
        """Tells whether only what is added to the model is trained."""
        return any(getattr(self, name) for name in METHOD_KEYS)

    @property
    def output_extension(self) -> int:
        """Counts the output layer's columns past those of the embedding."""
        return max(self.d_model - self.embedding_width, 0) if self.wide_output else 0

    @property
    def activation_dtype(self) -> str:
        """Names the type of the hidden states. Until a platform has decided `auto`, that is float32."""
        return "bfloat16" if self.dtype in ("bfloat16", "float8") else "float32"

    @property
    def has_decoder_embedding(self) -> bool:
        return self.layout == "encoder_decoder" and not self.share_embeddings

    @property
    def rotary_turns(self) -> tuple[float, float]:
        return self.rotary_ramp or (1.0, 32.0 if self.rotary_scaling == "yarn" else 4.0)

    @property
    def rotary_multiplier(self) -> float:
        if self.rotary_scaling != "yarn":
            return 1.0
        return self.rotary_gain or 1 + 0.1 * math.log(max(self.rotary_interpolation, 1))

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.d_model // self.num_heads

    @property
    def attention_scale(self) -> float:
        return (self.attention_scale_width or self.head_width) ** -0.5 if self.scale_attention else 1.0

    @property
    def widening(self) -> float:
        return self.d_model / (self.mup_base_width or self.d_model)

    @property
    def mlp_width(self) -> int:
        return self.mlp_dim or 4 * self.d_model

    @property
    def embedding_width(self) -> int:
        return self.embedding_dim or self.d_model

    @property
    def decoder_depth(self) -> int:
        return self.num_decoder_layers or self.num_layers

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def vocab_rows(self) -> int:
        assert self.vocab_size is not None, "the tokenizer's size is filled in before a network is built"
        return self.vocab_size
