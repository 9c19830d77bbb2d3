"""Records which experts a transformers model picks on a text, for `bench.routing` to replay.

python launch/record_routing.py ibm-granite/granite-3.1-1b-a400m-instruct granite.npz
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("out", type=Path)
parser.add_argument("--text", type=Path, help="by default, Python's reference manual")
parser.add_argument("--tokens", type=int, default=1024)
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
layers = [module for module in model.modules() if hasattr(module, "_apply_gate")]
if not layers:
    raise SystemExit(f"{args.model} has no experts of the kind that transformers registers")
picks: list[torch.Tensor] = []
for layer in layers:
    layer.register_forward_pre_hook(lambda _, inputs: picks.append(inputs[1]))

text = args.text.read_text(errors="replace") if args.text else topics["objects"] + topics["naming"]
with torch.no_grad():
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids
    model(tokens[:, : args.tokens])
ids, experts = torch.stack(picks).numpy().astype(np.int16), len(layers[0].down_proj)
np.savez_compressed(args.out, version=1, experts=experts, ids=ids)
print(f"{len(ids)} layers, {ids.shape[1]} tokens, top-{ids.shape[2]} of {experts} experts")
