"""Shrink a text encoder's embeddings with a PCA of its activations, folded in as a Linear.

It needs transformers, and downloads all-MiniLM-L6-v2 (90 MB).
"""

import tempfile

import torch
from sklearn import datasets
from transformers import AutoTokenizer, BertModel

import anypca

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class ReducedEncoder(BertModel):
    def __init__(self, config):
        super().__init__(config)
        self.reduce = torch.nn.Linear(config.hidden_size, config.reduced_size)
        self.post_init()

    def forward(self, **batch):
        return self.reduce(super().forward(**batch).last_hidden_state)


sets = (datasets.load_wine(), datasets.load_digits(), datasets.load_breast_cancer())
texts = [line for each in sets for line in each.DESCR.splitlines() if len(line.split()) > 4]
tokenizer, encoder = AutoTokenizer.from_pretrained(NAME), BertModel.from_pretrained(NAME)
last = f"encoder.layer.{encoder.config.num_hidden_layers - 1}"

with torch.inference_mode(), anypca.nn.collect(encoder, last) as seen:
    for start in range(0, len(texts), 16):
        batch = tokenizer(texts[start : start + 16], padding=True, return_tensors="pt")
        seen.mask = batch["attention_mask"]
        hidden = encoder(**batch).last_hidden_state
model = anypca.fit(seen[last], 64)
print(f"{model.n_samples} tokens; 64 of 384 axes keep {model.explained_variance_ratio.sum():.0%}")

encoder.config.reduced_size = 64
reduced = ReducedEncoder(encoder.config)
reduced.load_state_dict(encoder.state_dict(), strict=False)
reduced.reduce = anypca.nn.PCA.from_model(model).to_linear()
with tempfile.TemporaryDirectory() as folder, torch.no_grad():
    reduced.save_pretrained(folder)
    error = (ReducedEncoder.from_pretrained(folder)(**batch) - model.transform(hidden)).abs().max()
print(f"After saving and loading, the scores differ from the model's by {error:.0e}")
