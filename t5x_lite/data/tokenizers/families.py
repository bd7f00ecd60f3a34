"""What a published tokenizer's files leave to its class in Transformers, or to its config."""

from t5x_lite.data.tokenizers import recipes
from t5x_lite.data.tokenizers.formats import token_name
from t5x_lite.data.tokenizers.growing import add_sentinels
from t5x_lite.data.tokenizers.options import apply_options
from t5x_lite.data.tokenizers.pipeline import Json, Pipeline, added_token
from t5x_lite.data.tokenizers.specials import ROLE_NAMES
from t5x_lite.data.tokenizers.templates import Template

_ROLE_ALIASES = {"eos": "sep", "bos": "cls"}
_FRAMED_AS_BERT = ("bert", "distilbert", "electra", "mobilebert", "squeezebert", "albert", "bigbird")
_DEBERTAS = ("deberta", "debertav2")


def apply_config(pipeline: Pipeline, config: Json) -> None:
    """`config` holds tokenizer_config.json and its sister files, and the model's `model_type`."""
    family = family_of(config)
    if pipeline.model["type"] == "Unigram" and family in ("t5", "mt5", "albert", "xlmroberta"):
        _as_unigram_family(pipeline, family, config)
    apply_options(pipeline, family, config)
    _add_listed_tokens(pipeline, config)
    if family == "debertav2":
        pipeline.add_specials(["[MASK]"])  # its SentencePiece file has none
    for role in ROLE_NAMES:
        entry = config.get(f"{role}_token") or config.get(f"{_ROLE_ALIASES.get(role, role)}_token")
        if name := token_name(entry):
            pipeline.roles[role] = name
    pipeline.mark_known_specials()
    _prefer_cls_and_sep(pipeline, family, config)
    if family in ("t5", "mt5") and not pipeline.sentinel_ids():
        add_sentinels(pipeline, config.get("extra_ids", 100))
    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    named = [token_name(entry) for entry in listed] if isinstance(listed, list) else []
    known = pipeline.ids()
    pipeline.add_specials([name for name in named if name and name in known])


def family_of(config: Json) -> str:
    name = config.get("tokenizer_class") or config.get("model_type") or ""
    return name.removesuffix("Fast").removesuffix("Tokenizer").replace("-", "").replace("_", "").lower()


def _prefer_cls_and_sep(pipeline: Pipeline, family: str, config: Json) -> None:
    """BigBird names <s> and </s> too, but its texts stand between [CLS] and [SEP]."""
    cls, sep = token_name(config.get("cls_token")) or "[CLS]", token_name(config.get("sep_token")) or "[SEP]"
    ids, template = pipeline.ids(), Template.of(pipeline.post_processor)
    if cls not in ids or sep not in ids:
        return
    around = template.opening + template.closing
    if around == (ids[cls], ids[sep]) or (not around and family in _FRAMED_AS_BERT + _DEBERTAS):
        pipeline.roles |= {"bos": cls, "eos": sep}
        pipeline.add_specials([cls, sep])


def _as_unigram_family(pipeline: Pipeline, family: str, config: Json) -> None:
    pipeline.normalizer = [step for step in pipeline.normalizer if step["type"] == "Precompiled"]
    pipeline.pre_tokenizer = list(recipes.SPLIT_ON_WHITESPACE)
    pipeline.decoder = [*recipes.UNMARK_SPACES, recipes.DROP_OPENING_SPACE]
    if pipeline.model.get("byte_fallback"):  # mT5 has pieces for bytes, but Transformers never uses them
        pipeline.model["byte_fallback"] = False
    if family == "albert":
        pipeline.normalizer[:0] = [
            recipes.replace("``", '"'),
            recipes.replace("''", '"'),
            *([] if config.get("keep_accents") else [{"type": "NFKD"}, {"type": "StripAccents"}]),
            *([recipes.LOWERCASE] if config.get("do_lower_case", True) else []),
        ]
    vocab = pipeline.model["vocab"]
    if family == "xlmroberta" and vocab[0][0] == "<unk>":
        # The model was trained with fairseq's numbering, not with that of its SentencePiece file.
        opening = [[name, 0.0] for name in ("<s>", "<pad>", "</s>", "<unk>")]
        pipeline.model |= {"vocab": [*opening, *vocab[3:], ["<mask>", 0.0]], "unk_id": 3}
        pipeline.added = []


def _add_listed_tokens(pipeline: Pipeline, config: Json) -> None:
    """Tokens that were added in Transformers, which vocab.txt, vocab.json and .model files do not hold."""
    listed = {i: {"content": name, "normalized": True} for name, i in config.get("added_tokens", {}).items()}
    listed |= {int(i): token for i, token in config.get("added_tokens_decoder", {}).items()}
    present = {token["id"] for token in pipeline.added}
    for i, token in sorted(listed.items()):
        if i not in present:
            pipeline.added.append(added_token(**token | {"id": i}))
