"""Pre-trains a language model with Hugging Face's Trainer. It knows nothing of Paceline.

It takes every flag of TrainingArguments. Its tokens are made up, so bring your own data.
"""

from dataclasses import dataclass

import torch
import transformers

SAMPLES = 4096


@dataclass
class ModelArguments:
    model: str = "openai-community/gpt2"
    """A name on the Hub, or a folder. Only its config is read."""
    length: int = 1024


def main() -> None:
    parser = transformers.HfArgumentParser((ModelArguments, transformers.TrainingArguments))
    own, training = parser.parse_args_into_dataclasses()
    transformers.set_seed(training.seed)
    config = transformers.AutoConfig.from_pretrained(own.model)
    model = transformers.AutoModelForCausalLM.from_config(config)
    tokens = torch.randint(config.vocab_size, (SAMPLES, own.length))
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(model, training, train_dataset=samples).train()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
