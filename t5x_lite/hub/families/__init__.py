"""Transformers' model types. A new one is a subclass of `Family` in its own file, and a line in this table."""

from t5x_lite.hub.families.albert import Albert
from t5x_lite.hub.families.bart import Bart
from t5x_lite.hub.families.base import Family
from t5x_lite.hub.families.bert import Bert
from t5x_lite.hub.families.bigbird import BigBird
from t5x_lite.hub.families.deberta import Deberta, DebertaV2
from t5x_lite.hub.families.distilbert import DistilBert
from t5x_lite.hub.families.electra import Electra
from t5x_lite.hub.families.eurobert import EuroBert
from t5x_lite.hub.families.gpt import GPT1, GPT2
from t5x_lite.hub.families.gptj import GPTJ
from t5x_lite.hub.families.llama import Llama
from t5x_lite.hub.families.longformer import Longformer
from t5x_lite.hub.families.mobilebert import MobileBert
from t5x_lite.hub.families.roberta import Roberta, XLMRoberta
from t5x_lite.hub.families.squeezebert import SqueezeBert
from t5x_lite.hub.families.t5 import MT5, T5

# Of the families that express a model equally well, an export takes the first.
FAMILIES: dict[str, Family] = {
    family.model_type: family()
    for family in (
        *(XLMRoberta, Roberta, Bert, DistilBert, Albert, Electra, EuroBert),
        *(Longformer, BigBird, MobileBert, SqueezeBert, Deberta, DebertaV2),
        *(GPT2, GPT1, GPTJ, Llama),
        *(T5, MT5, Bart),
    )
}
