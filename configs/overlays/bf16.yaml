# For training only. The precision of attacks is `classifier.precision`.
trainer: {precision: bf16-mixed}
