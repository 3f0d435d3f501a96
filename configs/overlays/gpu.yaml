trainer: {accelerator: gpu, devices: 1}
