"""Times llm-compressor's GPTQ, the peer of `accuracy.py gptq`. It needs PyTorch, not this package.

python benchmarks/gptq_llm_compressor.py valid.txt
"""

import argparse
import time
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="a text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=32)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ids = tokenizer(args.calibration.read_text(), add_special_tokens=False).input_ids
    rows = [ids[512 * i : 512 * (i + 1)] for i in range(args.windows)]
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * 512] * len(rows)})
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    group = {"targets": ["Linear"], "weights": weights | {"group_size": 64}}
    recipe = GPTQModifier(config_groups={"all": group}, ignore=["lm_head"])

    wall, cpu = time.perf_counter(), time.process_time()
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=data,
        recipe=recipe,
        max_seq_length=512,
        num_calibration_samples=args.windows,
    )
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"llm-compressor GPTQ: {wall:.0f} s, {cpu:.0f} s of CPU time")


if __name__ == "__main__":
    main()
