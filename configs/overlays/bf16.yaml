# Train in bfloat16. The precision of attacks is `classifier.precision`.
trainer: {precision: bf16-mixed}
