# All GPUs of the node. Batch sizes count all devices together, so recipes stay as they are.
trainer: {accelerator: gpu, devices: -1}
