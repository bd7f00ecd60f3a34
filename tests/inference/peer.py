"""Transformers' own `generate`, with its results in our form."""

import torch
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

    @torch.no_grad()
    def score(self, context, target):
        """The log-probability of the ids `target` after the ids `context`, and whether each is the likeliest."""
        if self.has_encoder:
            logits = self.model(torch.tensor([context]), labels=torch.tensor([target])).logits[0]
        else:
            logits = self.model(torch.tensor([context + target[:-1]]), logits_to_keep=len(target)).logits[0]
        chosen = logits.log_softmax(-1)[range(len(target)), target]
        return chosen.sum().item(), logits.argmax(-1).tolist() == target

    def score_texts(self, context, continuation):
        source = self.tokenizer.encode(context)
        if self.has_encoder:
            return self.score(source, self.tokenizer.encode(continuation, add_special_tokens=False))
        return self.score(source, self.tokenizer.encode(context + continuation)[len(source) :])
