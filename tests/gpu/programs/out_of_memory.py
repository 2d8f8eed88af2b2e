"""One request that cannot be met. Filling the card instead would harm whoever else is using it."""

import torch
import training
from card import device

training.build()
size = torch.cuda.get_device_properties(device).total_memory
activations = torch.empty(2 * size, dtype=torch.uint8, device=device)  # FAULT
training.finish()
