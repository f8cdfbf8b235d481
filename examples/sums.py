"""Prints 1,000 small sums as tasks for gate=tasks: python examples/sums.py > sums.jsonl"""

import json
import random

# A solved example keeps a small model's answers short.
SOLVED = [{"role": "user", "content": "What is 12 + 7?"}, {"role": "assistant", "content": "12 + 7 = 19"}]

pairs = [(first, second) for first in range(13, 53) for second in range(2, 27)]
random.Random(0).shuffle(pairs)
for first, second in pairs:
    question = {"role": "user", "content": f"What is {first} + {second}?"}
    print(json.dumps({"messages": [*SOLVED, question], "expected": first + second}))
