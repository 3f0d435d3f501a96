# For training only: attacks and scores stay in float32 or better.
trainer: {precision: bf16-mixed}
