"""What `find_subnetwork` finds on a pretrained model with no tuning, beside simple baselines.

Run: python benchmarks/default_masks.py FILE.conllu. The sentences are the file's `# text` lines.
"""

import argparse
import statistics
from pathlib import Path

import torch
import transformers

import compolens as cl

MODEL = "distilbert/distilgpt2"
DENSITY = 0.3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treebank", type=Path)
    lines = parser.parse_args().treebank.read_text(encoding="utf-8").splitlines()
    texts = [line.removeprefix("# text = ") for line in lines if line.startswith("# text = ")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_safetensors=True).eval()
    tokens = torch.tensor(tokenizer(" ".join(texts), verbose=False)["input_ids"])
    batches = list(tokens[: len(tokens) // 128 * 128].view(-1, 8, 16))
    train, test = batches[20:], batches[:20]
    print(f"{MODEL}: {len(train)} training and {len(test)} test batches of 8 x 16 tokens")

    def report(name, subnet):
        with torch.no_grad(), subnet.only(model):
            value = statistics.fmean(float(cl.losses.next_token(model, batch)) for batch in test)
        print(f"{name:28} density {subnet.density:.2f}  test loss {value:.2f}", flush=True)

    def find(**options):
        return cl.find_subnetwork(
            model, train, loss=cl.losses.next_token, progress=False, **options
        )

    largest = find(method="magnitude", density=DENSITY)
    report("whole model", largest | ~largest)
    report("defaults", find())
    report("continuous sparsification", find(density=DENSITY))
    report("the same at a rate of 0.1", learned := find(density=DENSITY, learning_rate=0.1))
    report("hard concrete", find(method="hard_concrete", density=DENSITY))
    report("magnitude", largest)
    report("random", learned.control())


if __name__ == "__main__":
    main()
