"""Transformers' own `generate`, with its results in our form."""

import transformers


class Peer:
    def __init__(self, name):
        self.has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if self.has_encoder else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(name, dtype="float32").eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, padding_side="right" if self.has_encoder else "left"
        )
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def generate(self, prompts, **options):
        """Each output's new tokens, up to the one that ends it."""
        inputs = self.tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
        rows = self.model.generate(
            **inputs, do_sample=False, pad_token_id=self.tokenizer.pad_token_id, **options
        )
        new = rows[:, 1 if self.has_encoder else inputs["input_ids"].shape[1] :].tolist()
        end = self.tokenizer.eos_token_id
        return [row[: row.index(end)] if end in row else row for row in new]
