"""What a model learns from text. A new objective is one file, and a line in this table."""

from t5x_lite.config.registry import Registry
from t5x_lite.objectives.base import Objective
from t5x_lite.objectives.causal_lm import CausalLM
from t5x_lite.objectives.denoising import Denoising
from t5x_lite.objectives.mask_decoding import MaskDecoding
from t5x_lite.objectives.mixture import ObjectiveMixture
from t5x_lite.objectives.mlm import MaskedLM
from t5x_lite.objectives.next_sentence import NextSentence
from t5x_lite.objectives.prefix_lm import PrefixLM
from t5x_lite.objectives.replaced_tokens import ReplacedTokenDetection
from t5x_lite.objectives.sentence_order import SentenceOrder
from t5x_lite.objectives.span_corruption import SpanCorruption
from t5x_lite.objectives.tasks.classify import Classify
from t5x_lite.objectives.tasks.extractive_qa import ExtractiveQA
from t5x_lite.objectives.tasks.tag import Tag
from t5x_lite.objectives.tasks.text_to_text import TextToText
from t5x_lite.objectives.teachers.distillation import Distillation
from t5x_lite.objectives.teachers.theseus import Theseus
from t5x_lite.objectives.ul2 import UL2

OBJECTIVES: Registry[Objective] = Registry(
    "objective",
    Objective,
    {
        "causal_lm": CausalLM,
        "denoising": Denoising,
        "distillation": Distillation,
        "mixture": ObjectiveMixture,
        "mlm": MaskedLM,
        "mlm_emd": MaskDecoding,
        "mlm_nsp": NextSentence,
        "mlm_sop": SentenceOrder,
        "prefix_lm": PrefixLM,
        "replaced_token_detection": ReplacedTokenDetection,
        "span_corruption": SpanCorruption,
        "theseus": Theseus,
        "ul2": UL2,
        "classify": Classify,
        "text_to_text": TextToText,
        "tag": Tag,
        "extractive_qa": ExtractiveQA,
    },
)

DEFAULT_OBJECTIVES = {"encoder": "mlm", "decoder": "causal_lm", "encoder_decoder": "span_corruption"}
