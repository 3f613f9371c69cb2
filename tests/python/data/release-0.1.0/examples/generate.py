"""python generate.py MODEL: streams an answer from qmill's engine."""

import sys

import qmill

model = qmill.Model(sys.argv[1])
for piece in model.generate("Why is the sky blue?", max_tokens=48, temperature=0):
    print(piece, end="", flush=True)
print()
