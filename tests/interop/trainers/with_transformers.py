"""Transformers' Trainer, with accumulation, warm-up, evaluation and checkpoints. With `lora`, on PEFT's adapters.

The mistakes: a restart that does not resume, and an optimizer that was made before the adapters.
"""

import os
import sys

import outcome
import torch
import transformers

LORA = "lora" in sys.argv
losses, rates = [], []


class Trainer(transformers.Trainer):
    def training_step(self, *arguments, **keywords):
        loss = super().training_step(*arguments, **keywords)
        if len(losses) == self.state.global_step:
            losses.append(0.0)
            rates.append(self.optimizer.param_groups[0]["lr"])
        losses[-1] += loss.item()
        return loss


class CrashOnce(transformers.TrainerCallback):
    def on_step_end(self, arguments, state, control, **_):
        if state.global_step == 25 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and outcome.RANK == 1:
            raise ConnectionError("the tracking server went away")


transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
model = transformers.LlamaForCausalLM(config)
optimizer = None
if LORA:
    import peft

    if outcome.MISTAKE:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(8, (256, 8))]
arguments = transformers.TrainingArguments(
    f"{sys.argv[1]}-checkpoints",
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    max_steps=outcome.STEPS,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    warmup_steps=4,
    eval_strategy="steps",
    eval_steps=20,
    save_steps=20,
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=rows[:240],
    eval_dataset=rows[240:],
    optimizers=(optimizer, None),
    callbacks=[CrashOnce] if outcome.MISTAKE and not LORA else [],
)
trainer.train()  # FAULT
outcome.save(losses, rates, [weight.detach().numpy() for weight in model.parameters()])
