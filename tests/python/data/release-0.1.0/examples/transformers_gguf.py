"""python transformers_gguf.py MODEL.gguf TOKENIZER: generates in transformers, still quantized."""

import sys

from transformers import AutoTokenizer

import qmill.transformers

model = qmill.transformers.from_gguf(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])
ids = tokenizer("The sky is blue because", return_tensors="pt").input_ids.to(model.device)
print(tokenizer.decode(model.generate(ids, max_new_tokens=24, do_sample=False)[0]))
